"""Sets of sizes. The declared ranges are finite, so a guard is decided by trying every size."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy

from trt_patches.fx.expressions import Served, evaluated

from .exporter import Axis, Ranges

Sizes = Mapping[Axis, Any]  # for each dynamic axis a number, or an array of them
Box = dict[Axis, tuple[int, int]]
_MOST_POINTS = 2**22


@dataclass(frozen=True)
class Region:
    """The sizes for which a program is right."""

    axes: Mapping[Axis, Any]  # each dynamic axis as the program has it: a number or an expression
    guards: Sequence[Any]

    @property
    def is_static(self) -> bool:
        return all(size.is_Integer for size in self.axes.values())

    def conditions(self, sizes: Sizes) -> list[Any]:
        """For each guard and each axis, where it holds."""
        firsts = {size: at for at, size in reversed([*self.axes.items()]) if size.is_Symbol}
        values = {symbol: sizes[at] for symbol, at in firsts.items()}
        guards = (guard for guard in self.guards if guard.free_symbols <= values.keys())
        others = {at: size for at, size in self.axes.items() if firsts.get(size) != at}
        found = [evaluated(guard, values) != 0 for guard in guards]
        return found + [evaluated(size, values) == sizes[at] for at, size in others.items()]

    def holds(self, sizes: Sizes) -> Any:
        return functools.reduce(np.logical_and, self.conditions(sizes), np.True_)

    def served(self, box: Box, gaps: Sequence[Any], description: str) -> Served:
        """The box and its gaps with a symbol for each axis, which a saved program can test."""
        own = {at: sympy.Symbol("size_{}_{}".format(*at), integer=True) for at in self.axes}
        names = {size: own[at] for at, size in reversed([*self.axes.items()]) if size.is_Symbol}
        found = [guard.xreplace(names) for guard in gaps]
        found += [sympy.Eq(own[at], size.xreplace(names)) for at, size in self.axes.items()]
        found += [
            end for at, (low, high) in box.items() for end in (own[at] >= low, own[at] <= high)
        ]
        return Served(own, [c for c in dict.fromkeys(found) if c is not sympy.true], description)

    def gaps(self, box: Box) -> list[Any]:
        """The guards that say more than the box does."""
        spans = {self.axes[at]: span for at, span in box.items()}
        found = []
        for guard in (g for g in dict.fromkeys(self.guards) if g.free_symbols <= spans.keys()):
            count = int(_MOST_POINTS ** (1 / max(len(guard.free_symbols), 1)))
            lines = [_sample(*spans[symbol], count) for symbol in guard.free_symbols]
            values = dict(zip(guard.free_symbols, np.ix_(*lines), strict=True))
            found += [guard] * (not np.all(evaluated(guard, values)))
        return found

    def beside(self, other: Region) -> Region:
        """The sizes of either, for a region with the same axes."""
        symbols = {size for size in self.axes.values() if size.is_Symbol}
        own = ((g for g in each.guards if g.free_symbols <= symbols) for each in (self, other))
        return Region(self.axes, [sympy.Or(*(sympy.And(*guards) for guards in own))])

    def within(self, box: Box) -> Region:
        spans = ((self.axes[at], *span) for at, span in box.items())
        ends = [end for size, low, high in spans for end in (size >= low, size <= high)]
        return Region(self.axes, [*self.guards, *ends])


class Grid:
    """All sizes of the ranges. Axes with one name vary together, along one axis of each array."""

    def __init__(self, ranges: Ranges, start: Mapping[Axis, int]) -> None:
        self._start = start
        self._names = {at: dim.__name__ for at, dim in ranges.items()}
        self.box = {at: (max(dim.min, 1), dim.max) for at, dim in ranges.items()}
        spans = {self._names[at]: span for at, span in self.box.items()}
        counts = {name: high - low + 1 for name, (low, high) in spans.items()}
        self._all = {name: _sample(*span, _MOST_POINTS) for name, span in spans.items()}
        self.is_complete = math.prod(counts.values()) <= _MOST_POINTS
        while math.prod(counts.values()) > _MOST_POINTS:
            counts[max(counts, key=counts.__getitem__)] //= 2
        self._lines = {name: _sample(*spans[name], count) for name, count in counts.items()}
        self.sizes = self._spread(self._lines)

    def is_inside(self, region: Region) -> bool:
        """Whether every size is. A guard has few symbols, so that can be known of a large grid."""
        if self.is_complete:
            return bool(np.all(region.holds(self.sizes)))
        counts = {size: self.box[at][1] - self.box[at][0] + 1 for at, size in region.axes.items()}
        terms = (*region.guards, *region.axes.values())
        volumes = (math.prod(counts.get(symbol, 1) for symbol in t.free_symbols) for t in terms)
        if max(volumes) > _MOST_POINTS or not np.all(region.holds(self.sizes)):
            return False
        return all(map(np.all, region.conditions(self._spread(self._all))))

    def point(self, mask: Any, place: float = 0.5) -> dict[Axis, int]:
        """One of the marked sizes, with as few axes of size 1 as there can be."""
        mask = np.reshape(mask, np.shape(mask) or [1] * len(self._lines))
        lines = zip(self._lines.items(), np.nonzero(mask), mask.shape, strict=True)
        found = {name: line[at] for (name, line), at, count in lines if count > 1 or len(line) == 1}
        ones = np.zeros(int(mask.sum()), int)
        for n, sizes in enumerate(found.values()):  # unequal weights keep to one set of such axes
            ones += (sizes == 1) * (2 ** len(found) + 2**n)
        fewest = np.flatnonzero(ones == ones.min())
        chosen = fewest[round(place * (len(fewest) - 1))]
        return {
            at: int(found[name][chosen]) if name in found else self._start[at]
            for at, name in self._names.items()
        }

    def box_of(self, mask: Any) -> Box:
        pairs = {at: np.broadcast_arrays(sizes, mask) for at, sizes in self.sizes.items()}
        return {at: (int(n[marks].min()), int(n[marks].max())) for at, (n, marks) in pairs.items()}

    def _spread(self, lines: Mapping[str, Any]) -> Sizes:
        spread = dict(zip(lines, np.ix_(*lines.values()), strict=True))
        return {at: spread[name] for at, name in self._names.items()}


def _sample(low: int, high: int, count: int) -> Any:
    """Half are the smallest sizes, where paths change most often."""
    if count > high - low:
        return np.arange(low, high + 1)
    rest = np.linspace(low + count // 2, high, count - count // 2).round().astype(int)
    return np.union1d(np.arange(low, low + count // 2), np.append(rest, high))
