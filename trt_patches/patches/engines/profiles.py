"""Gives each engine a profile that covers whatever the model's inputs can produce."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.nodes import (
    bounds,
    expression_bounds,
    is_dynamic,
    ranges_of,
    tensors_of,
    value_of,
)
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around
from trt_patches.reference.sizes import symbolic_sizes
from trt_patches.upstream.pytorch import (
    example_of,
    expression_of,
    guard_at_most,
    hint_of,
    in_dynamo_backend,
    value_range,
)

PATCH = Patch(
    fault="The optimization profile of an intermediate engine is too narrow or negative when its "
    "sizes are derived from the model's input sizes. Under torch.compile, a size beyond an "
    "implicit limit of 4096 crashes, as does an int argument that falls below 1.",
    fix="Derives each profile from the ranges of the model's inputs. Beyond the limit, "
    "torch.compile recompiles with a limit four times as high. Where several sizes have no bound, "
    "their limits grow from the sizes seen, as far as the largest tensor stays under 2²⁷ elements.",
    symptoms=("TensorRT refused shape", "'Infinity' object has no attribute '_mpf_'"),
    reports=("https://github.com/pytorch/TensorRT/issues/3306",),
)

_FIRST_CEILING, _WIDENING = 4096, 4
_GROWTHS = 1024, 256, 64, 16, 8, 4, 2  # of the sizes that were seen, where several have no bound
_MOST_ELEMENTS = 2**27
_MOST_DERIVED = 2**20  # a product of guessed ceilings would reserve memory for nothing


class _Ceilings(dict[Any, int]):
    """Under torch.compile, the guessed maximum of each size where several have no upper bound."""


class _Nodes(list[Node]):
    """The nodes of the whole graph, before it is partitioned."""


def _compile(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    if compilation.held(_Nodes) is not None:
        return inner(gm, *args, **kwargs)
    ceilings = _ceilings(gm) if in_dynamo_backend() else _Ceilings()
    with compilation.holding(ceilings), compilation.holding(_Nodes(gm.graph.nodes)):
        return inner(gm, *args, **kwargs)


def _ceilings(gm: GraphModule) -> _Ceilings:
    """Each grows by one factor, which keeps the largest tensor small enough to reserve."""
    sizes = symbolic_sizes(value_of(list(gm.graph.find_nodes(op="placeholder"))))
    seen = {s: example_of(size, s) for size in sizes for s in expression_of(size).free_symbols}
    ends = {symbol: expression_bounds(symbol, ranges_of(sizes[0]))[1] for symbol in seen}
    free = {symbol: abs(n) or 1 for symbol, n in seen.items() if ends[symbol] == math.inf}
    if len(free) < 2:
        return _Ceilings()
    counts = (tensor.numel() for tensor in tensors_of(list(gm.graph.nodes)))
    volumes = {expression_of(count) for count in counts if is_dynamic(count)}
    volumes = {volume for volume in volumes if volume.free_symbols <= seen.keys()}
    for growth in _GROWTHS:
        grown = {s: min(n * growth, _ceiling(_FIRST_CEILING, n)) for s, n in free.items()}
        if all(volume.xreplace(ends | grown) <= _MOST_ELEMENTS for volume in volumes):
            break
    return _Ceilings({symbol: int(size) for symbol, size in grown.items()})


def _range(inner: Callable[..., Any], size: Any, user_symbol_bounds: Any = None) -> Any:
    """The upstream code fails or is too narrow for derived sizes, and guesses if `max` is None."""
    expression, example = expression_of(size), hint_of(size)
    if expression.is_Integer:  # upstream would start the range of a constant 2 at 1
        return dict.fromkeys(("min", "opt", "max"), int(expression))
    if example is None or not isinstance(size, torch.SymInt):
        return inner(size, *filter(None, [user_symbol_bounds]))
    spans = {s: _span(size, s, user_symbol_bounds or {}) for s in expression.free_symbols}
    least, most = _extremes(expression, {s: (low, high) for s, (low, high, _) in spans.items()})
    is_guessed = any(guessed for _, _, guessed in spans.values())
    if is_guessed:
        if most > _MOST_DERIVED and not expression.is_Symbol:
            most = _ceiling(_MOST_DERIVED, example)
        if in_dynamo_backend():
            guard_at_most(size, most)
    least = least if expression.is_Symbol else _start(size, least, user_symbol_bounds or {})
    span = {"min": min(least, example), "opt": example, "max": max(most, example)}
    lows = (expression_bounds(symbol, ranges_of(size))[0] for symbol in spans)
    if in_dynamo_backend() and -math.inf in lows:  # a Python int may be anything
        guard_at_most(-size, -span["min"])
    if declared := compilation.current().usual_sizes:
        usual = {symbol: declared.get(symbol) or example_of(size, symbol) for symbol in spans}
        span["opt"] = min(max(int(expression.xreplace(usual)), span["min"]), span["max"])
    compilation.note(__name__, is_guessed or not _is_stocks(span, inner, size, user_symbol_bounds))
    return span


def _start(size: Any, least: int, given: Mapping[Any, Any]) -> int:
    """Where the profile of a derived size starts, which is `least` for a mere number.

    Size 1, which export does not check, can make a tensor empty. Some layers refuse that.
    """
    floor = int(max(min(bounds(size)[0], 1), 0))
    if least >= floor:
        return least
    own, nodes = expression_of(size), compilation.held(_Nodes)
    sizes = {expression_of(n): n for x in tensors_of(nodes) for n in x.shape if is_dynamic(n)}
    if nodes is None or own in sizes:
        return floor
    if bounds(size)[0] < 0:  # a guard can rule out a negative difference of two sizes
        return least if len(own.free_symbols) == 1 or (hint_of(size) or 0) < 0 else floor
    leasts = (
        _extremes(other, {s: _span(n, s, given)[:2] for s in other.free_symbols})[0]
        for other, n in sizes.items()
        if other.free_symbols & own.free_symbols and hint_of(n) is not None
    )
    return least if all(n > 0 for n in leasts) else floor


def _is_stocks(span: Any, inner: Callable[..., Any], size: Any, given: Any) -> bool:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return bool(inner(size, *filter(None, [given])) == span)
    return False


def _span(size: Any, symbol: Any, given: Mapping[Any, Any]) -> tuple[int, int, bool]:
    """An input's least and greatest size, and whether the latter is a guess."""
    low, high = expression_bounds(symbol, ranges_of(size))
    if low == -math.inf and in_dynamo_backend() and (seen := example_of(size, symbol)) < 1:
        low = seen and -_ceiling(_FIRST_CEILING, -seen)
    low = 1 if low == 2 or low == -math.inf else low  # export takes 2 for the least of any size
    if symbol in given:
        low, high = max(low, given[symbol][0]), min(high, given[symbol][1])
    if (ceiling := (compilation.held(_Ceilings) or {}).get(symbol, math.inf)) < high:
        return int(low), int(ceiling), True
    if high < math.inf:
        return int(low), int(high), False
    first = _FIRST_CEILING if in_dynamo_backend() else upstream.guessed_maximum(low)
    return int(low), _ceiling(first, example_of(size, symbol)), True


def _ceiling(first: int, example: int) -> int:
    while first < example:
        first *= _WIDENING
    return first


def _extremes(expression: Any, spans: Mapping[Any, tuple[int, int]]) -> tuple[int, int]:
    functions = expression.atoms(sympy.Function)
    if any(type(part).__name__.endswith(("Mod", "Abs")) for part in functions):
        # A remainder and a magnitude have their extremes between the ends.
        low, high = expression_bounds(
            expression, {s: value_range(*span) for s, span in spans.items()}
        )
        return int(max(low, 0 if high > 0 else -(2**31))), int(min(high, 2**31 - 1))
    values = []
    for corner in itertools.product(*spans.values()):
        with contextlib.suppress(ZeroDivisionError):
            values.append(int(expression.subs(dict(zip(spans, corner, strict=True)))))
    return min(values), max(values)


def _is_true(record: logging.LogRecord) -> bool:
    """From 2.14 upstream warns that a range starts at 2, even where its profile starts at 1."""
    return "The compiled engine's min will be 2" not in str(record.msg)


def install(edits: Edits) -> None:
    log = logging.getLogger(upstream.hook("compile_module").__module__)
    log.addFilter(_is_true)
    edits.callback(log.removeFilter, _is_true)
    around(edits, "compile_module", _compile)
    around(edits, "size_range", _range)


def cases() -> list[Case]:
    return [
        Case(
            "a batch of 1 in an inner engine",
            lambda x: (x * 2).flatten().logcumsumexp(0).sin(),
            [(torch.rand(n, 7),) for n in (3, 1)],
            ({0: torch.export.Dim("batch", min=1, max=8)},),
            may_fall_back=True,
        ),
        Case(
            "beyond 4096 under torch.compile",
            lambda x: x * 2,
            [(torch.randn(n, 2),) for n in (3, 4, 4097, 20_000, 5)],
            frontend="torch.compile",
        ),
    ]
