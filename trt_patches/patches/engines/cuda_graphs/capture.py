"""One call of a module as a CUDA graph, and the memory that the graphs of a module share."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_patches.upstream import pytorch
from trt_patches.upstream.contexts import Context
from trt_patches.upstream.pytorch import tree_flatten, tree_unflatten

from . import driver
from .writes import SideBySide

CONSTANTS = int, bool, float, str, type(None)
UNANSWERED = object()  # in place of a result, which may itself be None
Contexts = dict[Any, Context | None]  # by engine module
running = threading.local()  # its `contexts` serve the engines that this thread calls


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() or id(tensor)


class Arena:
    """The stream on which a module is captured, and the memory pool of all its graphs.

    One replay ends before the next starts, and its inputs and results are copied right beside it.
    So the graphs can overwrite each other's memory, and the pool grows only to the largest.
    """

    def __init__(self, gpu: int) -> None:
        self._gpu, self._pool = gpu, torch.cuda.graph_pool_handle()
        self.stream = driver.private_stream(gpu)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream), torch.no_grad():
            release = pytorch.begin_allocating_to(self._gpu, self._pool)
            weakref.finalize(self, release).atexit = False
            try:
                yield
            finally:
                pytorch.end_allocating_to(self._gpu, self._pool)


@contextlib.contextmanager
def using(contexts: Contexts | None) -> Iterator[None]:
    running.contexts = contexts
    try:
        yield
    finally:
        running.contexts = None


class Capture:
    """The inputs at the places `copied` are copied in, and the others are used in place.

    The graph itself copies the inputs and the results, which is faster than launching the copies.
    """

    def __init__(
        self,
        call: Callable[[Sequence[Any]], Any],
        inputs: Sequence[Any],
        copied: Sequence[int],
        state: Sequence[Tensor],
    ) -> None:
        with torch.inference_mode(False):
            self._own = {place: torch.empty_like(inputs[place]) for place in copied}
        given = [self._own.get(place, value) for place, value in enumerate(inputs)]
        held = [*given, *state]

        def run() -> None:
            self._copies_in = [
                (place, own, driver.Copy(torch.empty_like(own), own))
                for place, own in self._own.items()
                if own.numel()
            ]
            with SideBySide():
                outputs, self._layout = tree_flatten(call(given))
            self._results = [*map(_dense, self._results_among(outputs, held))]
            self._copies_out = [
                (place, driver.Copy(result, torch.empty_like(result)))
                for place, result in enumerate(self._results)
                if result.numel()
            ]

        self._graph = driver.Graph(run)
        used = (t for place, t in enumerate(held) if place not in self._own)
        self._storages = {storage_of(t) for t in used if isinstance(t, Tensor)}
        self.launches = self._graph.nodes

    def _results_among(self, outputs: Sequence[Any], held: Sequence[Any]) -> list[Tensor]:
        """Each output is a constant, or a place among the inputs, the state and the results."""
        places = {id(t): place for place, t in enumerate(held) if isinstance(t, Tensor)}
        storages = {storage_of(t) for t in held if isinstance(t, Tensor)}
        results: list[Tensor] = []
        for output in outputs:
            if not isinstance(output, (Tensor, *CONSTANTS)):
                raise RuntimeError(f"an output is a {type(output).__name__}")
            if isinstance(output, Tensor) and id(output) not in places:
                if storage_of(output) in storages or not output.is_cuda:
                    raise RuntimeError("an output is a view of another tensor, or is on the CPU")
                storages.add(storage_of(output))
                places[id(output)] = len(held) + len(results)
                results.append(output)
        self._outputs = [
            (places[id(x)], None) if isinstance(x, Tensor) else (None, x) for x in outputs
        ]
        return results

    def would_hide_overlap(self, inputs: Sequence[Any]) -> bool:
        """A copy of an input would not see a write to memory that the input shares."""
        return any(storage_of(inputs[place]) in self._storages for place in self._own)

    def replay(self, inputs: Sequence[Any], state: Sequence[Tensor], stream: int) -> Any:
        """Launches nothing if the graph cannot copy from or to one of the tensors."""
        graph, rearranged = self._graph, []
        for place, own, copy in self._copies_in:
            x = inputs[place]
            if x.stride() != own.stride() or x.is_conj() or x.is_neg():
                rearranged.append(x := torch.empty_like(own).copy_(x.detach()))
            if not graph.move(copy, copy.source, x.data_ptr()):
                return UNANSWERED
        results = [*map(torch.empty_like, self._results)]
        for place, copy in self._copies_out:
            if not graph.move(copy, copy.target, results[place].data_ptr()):
                return UNANSWERED
        graph.launch(stream)
        found = (*inputs, *state, *results)
        outputs = [x if place is None else found[place] for place, x in self._outputs]
        return tree_unflatten(outputs, self._layout)


def _dense(x: Tensor) -> Tensor:
    """The same values, in a tensor whose bytes can be copied to one from `empty_like`."""
    is_so = x.stride() == torch.empty_like(x, device="meta").stride()
    return x if is_so and not (x.is_conj() or x.is_neg()) else x.clone()
