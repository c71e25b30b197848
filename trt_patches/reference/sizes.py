"""The sizes at which a dynamic graph is tried."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from trt_patches.fx.nodes import expression_bounds, is_dynamic, ranges_of
from trt_patches.upstream.pytorch import assumptions_of, example_of, expression_of, hint_of

Sizes = dict[Any, int]  # by symbol
Spans = Mapping[Any, tuple[float, float]]
_MOST_STEPS = 256  # away from a size, in search of one that the graph allows
_NO_REAL_BOUND = 2**30


def symbolic_sizes(recorded: Iterable[Any]) -> list[Any]:
    """The symbolic sizes of the values that a graph has recorded for its inputs."""
    shapes = (value.shape if isinstance(value, torch.Tensor) else [value] for value in recorded)
    return [n for shape in shapes for n in shape if is_dynamic(n) and hint_of(n) is not None]


def evaluated(size: Any, sizes: Sizes) -> int:
    return int(expression_of(size).xreplace(sizes)) if isinstance(size, torch.SymInt) else size


def usual_sizes(recorded: Sequence[Any], examples: Sequence[Any]) -> Sizes:
    """The sizes of the examples or, where there are none, those of the trace."""
    sizes = {
        symbol: example_of(size, symbol)
        for size in symbolic_sizes(recorded)
        for symbol in expression_of(size).free_symbols
    }
    for value, example in zip(recorded, examples, strict=True):
        if isinstance(value, torch.Tensor) and isinstance(example, torch.Tensor):
            for size, length in zip(value.shape, example.shape, strict=True):
                if is_dynamic(size) and len(symbols := expression_of(size).free_symbols) == 1:
                    found = sympy.solve(expression_of(size) - length, *symbols)
                    sizes.update(zip(symbols, map(int, found), strict=False))
    return sizes


def other_sizes(recorded: Sequence[Any], usual: Sizes, *limits: Spans) -> dict[str, Sizes]:
    """The smallest, an odd size and the largest, within all `limits`.

    A symbol that is in none of them has the range of the trace, which never starts
    below 2. A size with no upper bound goes to twice the usual one.
    """
    if not usual:
        return {}
    [traced, *_] = symbolic_sizes(recorded)
    spans = {}
    for symbol, size in usual.items():
        given = [limit[symbol] for limit in limits if symbol in limit]
        lows, highs = zip(*given or [expression_bounds(symbol, ranges_of(traced))], strict=True)
        high = min(highs) if min(highs) < _NO_REAL_BOUND else 2 * size
        spans[symbol] = int(max(*lows, 1)), int(high)
    return {
        "smallest": {symbol: low for symbol, (low, _) in spans.items()},
        "odd": {symbol: min(sum(span) // 2 | 1, span[1]) for symbol, span in spans.items()},
        "largest": {symbol: high for symbol, (_, high) in spans.items()},
    }


def spans_of(ranges: Mapping[Any, Any]) -> Spans:
    """From the `range_constraints` of an exported program."""
    return {symbol: expression_bounds(symbol, ranges) for symbol in ranges if symbol.is_Symbol}


def nearest_allowed(recorded: Sequence[Any], wanted: Sizes, usual: Sizes) -> Sizes:
    """The nearest sizes that the trace's guards allow. They may allow only even lengths, say."""
    facts = [fact for size in symbolic_sizes(recorded)[:1] for fact in assumptions_of(size)]
    facts = [fact for fact in facts if fact.free_symbols <= usual.keys() and _holds(fact, usual)]
    facts = [fact for fact in facts if not _only_excludes_one(fact)]
    if all(_holds(fact, wanted) for fact in facts):
        return wanted
    chosen = dict(usual)
    for symbol, size in wanted.items():
        own = [fact for fact in facts if symbol in fact.free_symbols]
        step = int(math.copysign(1, usual[symbol] - size))
        tried = (chosen | {symbol: n} for n in range(size, usual[symbol], step)[:_MOST_STEPS])
        chosen = next((sizes for sizes in tried if all(_holds(f, sizes) for f in own)), chosen)
    return chosen


def kept_equal(wanted: Sizes, usual: Sizes) -> Sizes:
    """Sizes that are equal in the example stay equal, and go as far as all of them can.

    A kernel may need that where the trace has no guard, as attention does of keys and values.
    """
    peers = {s: [wanted[other] for other in wanted if usual[other] == usual[s]] for s in wanted}
    return {s: max(min(sizes), min(usual[s], max(sizes))) for s, sizes in peers.items()}


def _holds(fact: Any, sizes: Sizes) -> bool:
    try:
        return bool(fact.xreplace({symbol: sympy.Integer(n) for symbol, n in sizes.items()}))
    except ZeroDivisionError:
        return False


def _only_excludes_one(fact: Any) -> bool:
    """Whether a guard only says that a size is not 1.

    A trace assumes that of every size, even if the declared range starts at 1.
    """
    return isinstance(fact, sympy.Ne) and fact.rhs == 1
