"""Covers the declared ranges with programs: one, unless the model takes several paths."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from trt_patches.errors import LOG, one_line
from trt_patches.fx.nodes import bounds, is_dynamic, tensors_of, value_of
from trt_patches.upstream.pytorch import expression_of, tree_leaves, user_inputs, value_range

from . import guards
from .agreement import agrees, is_refused
from .copies import guards_of_copies
from .exporter import Axis, Exporter, Ranges
from .merging import merged
from .part import Part
from .paths import takes_the_same_path
from .regions import Box, Grid, Region
from .ties import Ties

MOST_PARTS = 4
_MOST_TRACES = 2 * MOST_PARTS  # for further parts, of which some may be merged
_MOST_DOUBTS = 6  # that are settled by an export of their own; any more count as guards


@dataclass
class Plan:
    parts: list[Part]
    box: Box  # the declared ranges
    planner: _Planner | None = None
    is_whole: bool = True  # whether the first part has exactly the declared sizes
    has_rest: bool = False  # whether the model takes sizes that no part has
    listed: int = 0  # how many of the parts were added for `static_shapes`

    def static_part(self, sizes: Mapping[Axis, int]) -> Part:
        assert self.planner is not None
        return self.planner.static_part(sizes)

    def heed_narrowing(self, part: Part, fixed: Sequence[Any] = ()) -> None:
        """Compiling a program can narrow its ranges, and other parts must then make up for it."""
        inputs, box = value_of(user_inputs(part.program)), dict(part.box)
        for (place, axis), (low, high) in part.box.items():
            least, most = bounds(size := inputs[place].shape[axis])
            least = 1 if least == 2 and is_dynamic(size) else least  # 2 stands for 1 as well
            if part.region.axes[place, axis].is_Symbol:
                box[place, axis] = int(max(low, least)), int(min(high, most))
        gaps = Region(part.region.axes, fixed).gaps(box)
        if (gaps or box != part.box) and self.planner:
            part.box = box
            part.region = Region(part.region.axes, [*part.region.guards, *gaps]).within(box)
            if gaps:
                self.planner.shrink(part)
            self.planner.cover(self)


def plan(exporter: Exporter, declared: Ranges) -> Plan:
    # A size of 1 in the example would be fixed for good.
    start = {at: max(exporter.leaves[at[0]].shape[at[1]], 2) for at in declared}
    start = {at: min(size, declared[at].max) for at, size in start.items()}
    ties = Ties(exporter, declared, start)
    ranges = ties.named(across=False)
    if not ranges or exporter.is_strict:  # Dynamo has a proof of its own, and raises if it fails
        program = exporter.export(ranges, start)
        return Plan([Part(program, Region({}, ()), {}, exporter.objects)], {})
    try:
        trace = guards.traced(exporter, ranges, start)
    except Exception as error:  # It may be only a dynamic size that the model cannot take.
        usual = {at: exporter.leaves[at[0]].shape[at[1]] for at in ranges}
        try:
            trace = guards.traced(exporter, {}, usual)
        except Exception:
            raise error from error.__cause__
        LOG.info("the model can be exported only with static sizes: %s", one_line(error))
        return _Planner(exporter, ranges, start).alone(trace)
    if not trace.is_proven:
        before, ranges = ranges, ties.named(across=True)
        if any(ranges[at].__name__ != dim.__name__ for at, dim in before.items()):
            trace = guards.traced(exporter, ranges, start)
    return _Planner(exporter, ranges, start).start(trace)


class _Planner:
    def __init__(self, exporter: Exporter, ranges: Ranges, start: Mapping[Axis, int]) -> None:
        self._exporter, self._ranges, self._start = exporter, ranges, start
        self._grid = Grid(ranges, start)
        self._left: Any = np.True_  # the sizes that no part has yet

    def start(self, first: guards.Trace) -> Plan:
        grid = self._grid
        plan = Plan([self._part(self._wider(first, self._ranges, self._start))], grid.box, self)
        if not self._has_everything(plan.parts[0]):
            self.cover(plan, merges=True)
            if len(plan.parts) == 1 and self._has_everything(plan.parts[0]):
                plan.is_whole, plan.has_rest = True, False
        return plan

    def alone(self, trace: guards.Trace) -> Plan:
        """Leaves all other sizes to PyTorch, since each further try could take as long to fail."""
        part = self._bounded(self._part(trace))
        return Plan([part], self._grid.box, is_whole=False, has_rest=True)

    def static_part(self, sizes: Mapping[Axis, int]) -> Part:
        try:
            trace = guards.traced(self._exporter, {}, sizes)
        except Exception as error:
            tensors = tensors_of(self._exporter.examples(sizes))
            raise ValueError(
                f"static_shapes has {[list(x.shape) for x in tensors]}, at which the model cannot "
                f"be exported: {one_line(error)}"
            ) from error
        box = {at: (sizes[at], sizes[at]) for at in self._ranges}
        return Part(trace.program, Region(self._axes(trace), ()), box, trace.objects)

    def _has_everything(self, part: Part) -> bool:
        grid = self._grid
        return grid.is_inside(part.region) and all(end >= 3 for _, end in grid.box.values())

    def shrink(self, part: Part) -> None:
        """TensorRT would refuse a profile that ends at sizes for which the graph does not hold."""
        if np.any(inside := part.region.holds(self._grid.sizes)):
            part.box = self._grid.box_of(inside)
            part.narrow()

    def cover(self, plan: Plan, merges: bool = False) -> None:
        """Adds parts for the sizes that none has. Parts that are compiled must not be merged."""
        is_known = self._grid.is_complete or self._grid.is_inside(plan.parts[0].region)
        plan.is_whole, plan.has_rest, self._left = False, not is_known, np.True_
        for part in plan.parts:
            self._left = self._left & ~self._bounded(part).region.holds(self._grid.sizes)
        for traces in itertools.count():
            if not np.any(self._left):
                break
            trace, are_refused = self._trace_what_is_left(plan.parts[0].region)
            if trace is None or len(plan.parts) == MOST_PARTS or traces == _MOST_TRACES:
                plan.has_rest = not are_refused
                break
            part = self._bounded(self._part(trace))
            if sum(map(self._is_narrow, [*plan.parts, part])) > 1:
                plan.has_rest = True
                break
            plan.parts.append(part)
            self._left = self._left & ~plan.parts[-1].region.holds(self._grid.sizes)
            if merges:
                plan.parts = merged(plan.parts, self._grid, self._exporter)

    def _bounded(self, part: Part) -> Part:
        """Only ends that differ from the declared ones are added, so that the masks stay small."""
        ends = {at: span for at, span in part.box.items() if span != self._grid.box[at]}
        part.region = part.region.within(ends)
        return part

    def _wider(
        self, trace: guards.Trace, ranges: Ranges, sizes: Mapping[Axis, int]
    ) -> guards.Trace:
        """That trace, unless one without the guards of kernels and layouts holds for more sizes."""

        def lacks(trace: guards.Trace, *more: Any) -> float:
            region = Region(self._axes(trace), [*trace.guards, *more])
            return float(np.mean(self._left & ~region.holds(self._grid.sizes)))

        if trace.is_proven or (
            self._grid.is_complete and not lacks(trace, *trace.doubts, *trace.choices)
        ):
            return trace
        try:
            other = guards.for_any_kernel(self._exporter, ranges, sizes)
        except GuardOnDataDependentSymNode:  # Lowering would fail much later, with no advice.
            raise
        except Exception:  # as where the model needs a plain number from a stand-in
            return trace
        is_wider = other.is_proven or lacks(other) < lacks(trace) - 1e-12
        return other if is_wider else trace

    def _axes(self, trace: guards.Trace) -> dict[Axis, Any]:
        inputs = value_of(user_inputs(trace.program))
        sizes = {at: inputs[at[0]].shape[at[1]] for at in self._ranges}
        return {
            at: expression_of(n) if is_dynamic(n) else sympy.Integer(int(n))
            for at, n in sizes.items()
        }

    def _part(self, trace: guards.Trace) -> Part:
        axes = self._axes(trace)
        trace = trace._replace(guards=[*trace.guards, *self._deciding(trace, axes)])
        copies = guards_of_copies(trace.program, axes, self._grid.box)
        region = Region(axes, [*trace.guards, *copies, *self._confirmed(trace, axes)])
        own = region.holds(self._grid.sizes) & self._left
        examples = tree_leaves(trace.program.example_inputs)
        box = self._grid.box_of(own) if np.any(own) else {}
        for at in axes:  # a grid that is only a sample may lack the example
            size = examples[at[0]].shape[at[1]]
            box[at] = min(size, *box.get(at, [size])), max(size, *box.get(at, [size]))
        return Part(trace.program, region, box, trace.objects, self._refuse_zero(trace, axes))

    def _deciding(self, trace: guards.Trace, axes: Mapping[Axis, Any]) -> list[Any]:
        """The model's choices that matter. Those that are false together are reversed together."""
        sizes = self._grid.sizes
        truths = {choice: Region(axes, [choice]).holds(sizes) for choice in trace.choices}
        untried = Region(axes, trace.guards).holds(sizes) & self._left
        untried = untried & ~Region(axes, trace.choices).holds(sizes)
        found: list[Any] = []
        for trial in itertools.count():
            if not np.any(untried):
                break
            false = _false_at(trace.choices, axes, self._grid.point(untried))
            same = (~holds if choice in false else holds for choice, holds in truths.items())
            alike = functools.reduce(np.logical_and, same, untried)
            spans = self._grid.box_of(alike).items()
            known = {axes[at]: sympy.Integer(low) for at, (low, high) in spans if low == high}
            if trial < _MOST_DOUBTS and takes_the_same_path(trace, false, known):
                untried = untried & ~alike
            else:
                found += false or trace.choices
                untried = untried & Region(axes, found).holds(sizes)
        return found

    def _refuse_zero(self, trace: guards.Trace, axes: Mapping[Axis, Any]) -> bool:
        """No part is traced at 0. So where the model takes another path there, 0 is left out."""
        ranges, examples = (
            trace.program.range_constraints,
            tree_leaves(trace.program.example_inputs),
        )
        from_zero = [size for size, span in ranges.items() if span.lower == 0]
        for symbol in from_zero:
            sizes = {at: examples[at[0]].shape[at[1]] * (n != symbol) for at, n in axes.items()}
            false = _false_at(trace.choices, axes, sizes)
            if false and not takes_the_same_path(trace, false, {symbol: sympy.Integer(0)}):
                ranges[symbol] = value_range(1, ranges[symbol].upper)
        return any(ranges[symbol].lower for symbol in from_zero)

    def _confirmed(self, trace: guards.Trace, axes: Mapping[Axis, Any]) -> list[Any]:
        """The doubts that matter. Where one is false, a trace at that size gives other values."""
        found: list[Any] = []
        trials = 0
        for doubt in dict.fromkeys(trace.doubts):
            inside = Region(axes, [*trace.guards, *found]).holds(self._grid.sizes) & self._left
            if np.any(false := inside & ~Region(axes, [doubt]).holds(self._grid.sizes)):
                trials += 1
                sizes = self._grid.point(false, 0)
                if trials > _MOST_DOUBTS or not agrees(self._exporter, trace.program, sizes):
                    found.append(doubt)
        return found

    def _trace_what_is_left(self, first: Region) -> tuple[guards.Trace | None, bool]:
        """The trace, or else whether the model itself has refused each size that was tried."""
        tried = []
        for sizes in self._likely_sizes(first):
            ranges = {at: dim for at, dim in self._ranges.items() if sizes[at] > 1}
            with contextlib.suppress(Exception):
                trace = guards.traced(self._exporter, ranges, sizes)
                return self._wider(trace, ranges, sizes), False
            tried.append(sizes)
        return None, all(is_refused(self._exporter, sizes) for sizes in tried)

    def _likely_sizes(self, first: Region) -> Iterator[dict[Axis, int]]:
        """Three of those that are left, one that meets the first part's equalities, and the ends.

        A model may demand those equalities of every size, such as being a multiple of 8.
        """
        yield from (self._grid.point(self._left, place) for place in (0.5, 0, 1))
        demands = [guard for guard in first.guards if isinstance(guard, sympy.Eq)]
        meets = self._left & Region(first.axes, demands).holds(self._grid.sizes)
        if demands and np.any(meets):
            yield self._grid.point(meets)
        for end in (0, 1):  # The user has declared the least sizes together, and the greatest.
            ends = (self._grid.sizes[at] == span[end] for at, span in self._grid.box.items())
            if np.any(corner := functools.reduce(np.logical_and, ends, self._left)):
                yield self._grid.point(corner)

    def _is_narrow(self, part: Part) -> bool:
        """Whether a few such parts would hardly cover what is left.

        One may be a special case, such as the size that the model was trained at. A second shows
        that the model loops over a length or its chunks.
        """
        share = np.mean(Region(part.region.axes, ()).within(part.box).holds(self._grid.sizes))
        return bool(2 * MOST_PARTS * share <= np.mean(self._left))


def _false_at(choices: list[Any], axes: Mapping[Axis, Any], sizes: Mapping[Axis, int]) -> list[Any]:
    return [c for c in dict.fromkeys(choices) if not np.all(Region(axes, [c]).holds(sizes))]
