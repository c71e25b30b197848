"""The calls with which the engines of one compile are checked."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.errors import is_out_of_memory
from trt_patches.fx.nodes import expression_bounds, ranges_of
from trt_patches.mending.partition import Partition
from trt_patches.reference.data import Data
from trt_patches.reference.indices import Guard
from trt_patches.reference.replay import Replay, branches_of
from trt_patches.reference.sizes import (
    Sizes,
    Spans,
    evaluated,
    kept_equal,
    nearest_allowed,
    other_sizes,
    symbolic_sizes,
    usual_sizes,
)
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.interpreter import profile_of
from trt_patches.upstream.pytorch import expression_of, in_dynamo_backend

from .trial import Call, Skipped

aten = torch.ops.aten
Profiles = Sequence[tuple[Any, tuple[int, int, int]]]  # sizes, each with its least, usual and most
_GUESSED = 4096  # under torch.compile, a bound beyond this is a guard of some kernel's


def traced_spans(recorded: Sequence[Any]) -> Spans:
    """The size ranges under torch.compile.

    A build makes them finite, so they are read before it.
    """
    sizes = symbolic_sizes(recorded)
    symbols = {symbol: size for size in sizes for symbol in expression_of(size).free_symbols}
    spans = {symbol: expression_bounds(symbol, ranges_of(size)) for symbol, size in symbols.items()}
    return {s: (low, high if high <= _GUESSED else math.inf) for s, (low, high) in spans.items()}


def calls_for(
    compiled: GraphModule, engines: Mapping[Node, Partition], data: Data, spans: Spans, out: Skipped
) -> list[Call]:
    calls: list[Call] = []
    usual = usual_sizes(data.recorded, data.examples)
    profiles = [entry for part in engines.values() for entry in profile_of(part.module, part.specs)]
    for label, sizes in _sizes(data, usual, spans, profiles).items():
        # Only torch.compile keeps calls from a graph by its guards.
        allowed = nearest_allowed(data.recorded, sizes, usual)
        choices = [allowed] if allowed == sizes or in_dynamo_backend() else [sizes, allowed]
        if (equal := nearest_allowed(data.recorded, kept_equal(allowed, usual), usual)) != usual:
            choices += [equal] * (equal not in choices)
        if _is_beyond_a_guess(sizes, spans, profiles):
            out[label] = "a size with no upper bound ends before it"
            continue
        attempts = (inputs for at in choices for inputs in data.attempts(at, label == "example"))
        torch.cuda.empty_cache()  # one size's blocks are too small for the next
        with out.on_error(label):
            made = (Call(label, _as_taken(compiled, x), data.are_own(x)) for x in attempts)
            calls.append(_first_valid(compiled, engines, made, label == "example"))
            if len(calls) == 1 and any(branches_of(part.module) for part in engines.values()):
                calls.append(replace(calls[0], label="opposite", inputs=_opposite(calls[0].inputs)))
    return calls


def _sizes(data: Data, usual: Sizes, spans: Spans, profiles: Profiles) -> dict[str, Sizes]:
    """A profile may end before the declared range does, or be a guess that is far too large."""
    limits = [
        {symbol: (low, high if _is_bounded(symbol, spans) else min(high, 2 * usual[symbol]))}
        for size, (low, _, high) in profiles
        if (symbol := expression_of(size)) in usual
    ]
    found = {"example": usual} if data.has_examples else {}
    if not data.has_examples or data.has_dull_examples:
        found["usual"] = usual
    for label, sizes in other_sizes(data.recorded, usual, spans, *limits).items():
        if sizes not in found.values():
            found[label] = sizes
    return found


def _is_bounded(symbol: Any, spans: Spans) -> bool:
    return spans.get(symbol, (0, math.inf))[1] < math.inf


def _is_beyond_a_guess(sizes: Sizes, spans: Spans, profiles: Profiles) -> bool:
    """Whether a size exceeds a guessed maximum, as the product of two unbounded sizes can."""
    return any(
        evaluated(size, sizes) > high
        for size, (_, _, high) in profiles
        if (symbols := expression_of(size).free_symbols) <= sizes.keys()
        and not all(_is_bounded(symbol, spans) for symbol in symbols)
    )


def _as_taken(compiled: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Lowering has a complex input as pairs, and partitioning makes it complex again."""
    nodes = compiled.graph.find_nodes(op="placeholder")
    are_pairs = [any(u.target is aten.view_as_real.default for u in node.users) for node in nodes]
    return [
        torch.view_as_complex(x.contiguous()) if is_pairs and not x.is_complex() else x
        for x, is_pairs in zip(inputs, are_pairs, strict=True)
    ]


def _opposite(inputs: Sequence[Any]) -> list[Any]:
    """Inverts the data, which may reach the other branch of a `torch.cond`."""

    def opposite(x: Tensor) -> Tensor:
        return ~x if x.dtype == torch.bool else -x if x.is_floating_point() else x

    return [opposite(x) if isinstance(x, Tensor) else x for x in inputs]


def _first_valid(
    compiled: GraphModule, engines: Mapping[Node, Partition], attempts: Iterator[Call], own: bool
) -> Call:
    """The first inputs that PyTorch accepts.

    Generated data that yields NaN shows less, so it is the last choice. If PyTorch accepts none,
    the first inputs still serve for the engines before the node that rejects them.
    """
    valid, refused = list[Call](), list[Call]()
    for call in attempts:
        try:
            with Guard(call.trusted):
                if _is_finite(compiled, engines, call) or own:
                    return call
            valid.append(call)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            refused = refused or [call]
        if len(valid) > 2:
            break
    return [*valid, *refused][0]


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
