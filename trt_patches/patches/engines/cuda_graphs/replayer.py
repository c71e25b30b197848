"""Decides for each call whether to run it without a CUDA graph, capture one or replay one.

A graph holds addresses. Small inputs that are only read are copied to tensors of its own. All
others are used in place, so each set of their addresses has its own graph. The first call with new
addresses runs without a graph: that is the warm-up, and no write is ever made twice or for nothing.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_patches.errors import is_out_of_memory, one_line, warn
from trt_patches.patching.hooks import PreHook
from trt_patches.upstream import cudagraphs
from trt_patches.upstream.compiled import gpu_of
from trt_patches.upstream.pytorch import (
    buffer_table,
    hooks_of,
    input_layout,
    plain_call,
    tree_flatten,
    tree_unflatten,
)

_MOST_GRAPHS = 64
_MOST_COPIED = 2**20  # bytes, which take about as long as launching the copy


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() or id(tensor)


class _Capture:
    def __init__(self, inputs: Sequence[Any], copied: Sequence[int]) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):
            self.own = {i: inputs[i].detach().clone() for i in copied}

    def keep(self, result: Any, inputs: Sequence[Any], state: Sequence[Tensor]) -> None:
        """An input or a buffer that the model returns is stored as its position only."""
        outputs, self._layout = tree_flatten(result)
        places = {id(t): i for i, t in enumerate((*inputs, *state)) if isinstance(t, Tensor)}
        self._outputs = [(places[id(t)], None) if id(t) in places else (None, t) for t in outputs]
        self._storages = {_storage(t) for t in (*inputs, *state) if isinstance(t, Tensor)}

    def would_hide_overlap(self, inputs: Sequence[Any]) -> bool:
        """A copy of an input would not see a write to memory that the input shares."""
        return any(_storage(inputs[place]) in self._storages for place in self.own)

    def replay(self, inputs: Sequence[Any], state: Sequence[Tensor]) -> Any:
        for place, tensor in self.own.items():
            tensor.copy_(inputs[place].detach() if inputs[place].requires_grad else inputs[place])
        self.graph.replay()
        given = (*inputs, *state)
        outputs = [
            given[place] if place is not None else t.clone() if isinstance(t, Tensor) else t
            for place, t in self._outputs
        ]
        return tree_unflatten(outputs, self._layout)


class Replayer(PreHook):
    """Stands in for the call of `module`, which writes to the inputs at the places `written`."""

    def __init__(self, module: torch.nn.Module, written: Collection[int]) -> None:
        self._module, self._written, self._plain = module, set(written), plain_call(module)
        self._is_on = cudagraphs.mode_query()
        tables = map(buffer_table, module.modules())
        self._state = [(table, name) for table in tables for name in table]
        self._engines = list(module.children())
        gpus = [gpu_of(engine) for engine in self._engines if hasattr(engine, "settings")]
        self._gpu = gpus[0] if gpus else torch.cuda.current_device()
        self._lock, self._stream = threading.RLock(), torch.cuda.current_stream(self._gpu)
        self._forget(None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            return self._plain(*args, **kwargs)
        with self._lock, torch.cuda.device(self._gpu):
            stream = torch.cuda.current_stream()
            if stream != self._stream:
                stream.wait_stream(self._stream)
                self._stream = stream
            return self._call(args, kwargs)

    def _forget(self, kind: Any) -> None:
        self._kind = kind
        self._captures: OrderedDict[Any, _Capture | None] = OrderedDict()

    def _call(self, args: Any, kwargs: Any) -> Any:
        flat = not kwargs and all(type(arg) is Tensor for arg in args)
        inputs, layout = (args, None) if flat else tree_flatten((args, kwargs))
        state = [table[name] for table, name in self._state]
        # TensorRT keeps one set of sizes for an engine, so graphs for other sizes go stale.
        kind = (
            layout,
            [(t.shape, t.dtype, t.device) if isinstance(t, Tensor) else t for t in inputs],
            [*map(cudagraphs.context_of, self._engines)],
            hooks_of(self._module),
            self._is_on(),
        )
        if kind != self._kind:
            self._forget(kind)
            self._sort(inputs, layout)
        if not self._is_capturable:
            return self._plain(*args, **kwargs)
        key = (
            *[(inputs[i].data_ptr(), inputs[i].stride()) for i in self._in_place],
            *[t.data_ptr() for t in state if t is not None],
        )
        if key not in self._captures:
            result = self._plain(*args, **kwargs)
            self._captures[key] = None
            if len(self._captures) > _MOST_GRAPHS:
                self._captures.popitem(last=False)
            return result
        self._captures.move_to_end(key)
        capture = self._captures[key] or self._capture(inputs, layout, state)
        self._captures[key] = capture
        if capture is None or capture.would_hide_overlap(inputs):
            return self._plain(*args, **kwargs)
        return capture.replay(inputs, state)

    def _sort(self, inputs: Sequence[Any], layout: Any) -> None:
        tensors = {i: t for i, t in enumerate(inputs) if isinstance(t, Tensor)}
        # Keywords in another order than the example's move the written inputs to other places.
        is_moved = self._written and layout not in (None, input_layout(self._module))
        written = tensors if is_moved else self._written
        self._copied = [
            i for i, t in tensors.items() if i not in written and t.nbytes <= _MOST_COPIED
        ]
        self._in_place = [i for i in tensors if i not in self._copied]
        self._is_capturable = (
            self._is_on()
            and all(t.is_cuda for t in tensors.values())
            and all(isinstance(hook, PreHook) for hook in hooks_of(self._module))
        )

    def _capture(self, inputs: Sequence[Any], layout: Any, state: Sequence[Any]) -> _Capture | None:
        capture = _Capture(inputs, self._copied)
        inputs = [capture.own.get(i, value) for i, value in enumerate(inputs)]
        args, kwargs = (inputs, {}) if layout is None else tree_unflatten(inputs, layout)
        # One replay ends before the next starts, and its results are copied out: memory is shared.
        pools = (other.graph.pool() for other in self._captures.values() if other)
        pool = next(pools, None) or torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.stream(torch.cuda.Stream()), cudagraphs.capturing(capture.graph, pool):
                capture.keep(self._plain(*args, **kwargs), inputs, state)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cudagraphs.capture_each_engine()
            cause = one_line(error.__context__ or error)
            warn(f"this module cannot be one CUDA graph, so each engine gets its own. {cause}")
            return None
        return capture
