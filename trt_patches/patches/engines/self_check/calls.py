"""The calls with which the engines of one compile are checked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.errors import is_out_of_memory
from trt_patches.fx.nodes import expression_bounds, ranges_of
from trt_patches.mending.partition import Partition
from trt_patches.reference.data import Data
from trt_patches.reference.indices import Guard
from trt_patches.reference.replay import Replay
from trt_patches.reference.sizes import (
    Sizes,
    Spans,
    nearest_allowed,
    other_sizes,
    symbolic_sizes,
    usual_sizes,
)
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.interpreter import profile_of
from trt_patches.upstream.pytorch import expression_of, in_dynamo_backend

from .trial import Call, Skipped

_GUESSED = 4096  # under torch.compile, a bound beyond this is a guard of some kernel's


def traced_spans(recorded: Sequence[Any]) -> Spans:
    """Under torch.compile. A build makes the ranges finite, so they are read before it."""
    sizes = symbolic_sizes(recorded)
    symbols = {symbol: size for size in sizes for symbol in expression_of(size).free_symbols}
    spans = {symbol: expression_bounds(symbol, ranges_of(size)) for symbol, size in symbols.items()}
    return {
        s: (low, high if high <= _GUESSED else float("inf")) for s, (low, high) in spans.items()
    }


def calls_for(
    compiled: GraphModule, engines: Mapping[Node, Partition], data: Data, spans: Spans, out: Skipped
) -> list[Call]:
    calls: list[Call] = []
    usual = usual_sizes(data.recorded, data.examples)
    for label, sizes in _sizes(data, usual, spans, engines.values()).items():
        # Only torch.compile keeps calls from a graph by its guards.
        allowed = nearest_allowed(data.recorded, sizes, usual)
        choices = [allowed] if allowed == sizes or in_dynamo_backend() else [sizes, allowed]
        attempts = (inputs for at in choices for inputs in data.attempts(at, label == "example"))
        with out.on_error(label):
            made = (Call(label, inputs, data.are_own(inputs)) for inputs in attempts)
            calls.append(_first_valid(compiled, engines, made, label == "example"))
    return calls


def _sizes(
    data: Data, usual: Sizes, spans: Spans, partitions: Iterable[Partition]
) -> dict[str, Sizes]:
    """A profile may end before the declared range does. One that was guessed counts for nothing."""
    profiles = [
        {expression_of(size): (low, high)}
        for partition in partitions
        for size, (low, _, high) in profile_of(partition.module, partition.specs)
        if spans.get(expression_of(size), (0, float("inf")))[1] < float("inf")
    ]
    found = {"example": usual} if data.has_examples else {}
    if not data.has_examples or data.has_dull_examples:
        found["usual"] = usual
    for label, sizes in other_sizes(data.recorded, usual, spans, *profiles).items():
        if sizes not in found.values():
            found[label] = sizes
    return found


def _first_valid(
    compiled: GraphModule, engines: Mapping[Node, Partition], attempts: Iterator[Call], own: bool
) -> Call:
    """The first that PyTorch takes. Made-up data that ends in NaN shows nothing, so it is last."""
    valid, errors = [], []
    for call in attempts:
        try:
            with Guard(call.trusted):
                if _is_finite(compiled, engines, call) or own:
                    return call
            valid.append(call)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(error.with_traceback(None))
        if len(valid) > 2:
            break
    if not valid:
        raise errors[0]
    return valid[0]


def _is_finite(compiled: GraphModule, engines: Mapping[Node, Partition], call: Call) -> bool:
    """Runs all of it in PyTorch, as far as the last engine."""
    run, waiting, is_finite = Replay(compiled), dict(engines), True
    run.start(call.inputs)
    for node in compiled.graph.nodes:
        if not waiting:
            break
        if partition := waiting.pop(node, None):
            replay = Replay(partition.module, stock.device_of(partition.settings))
            results = replay.results(run.fetch_args_kwargs_from_env(node)[0])
            is_finite &= not any(isinstance(t, Tensor) and t.isnan().any() for t in results)
            run.finish(node, results[0] if len(results) == 1 else results)
        else:
            run.step(node)
    return is_finite
