"""Covers the declared ranges with programs: one, unless the model takes several paths."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram

from trt_patches import upstream
from trt_patches.fx.nodes import bounds, is_dynamic, ranges_of, value_of
from trt_patches.upstream.pytorch import expression_of, tree_leaves, user_inputs, value_range

from . import guards
from .exporter import Axis, Exporter, Ranges
from .objects import Objects
from .regions import Box, Grid, Region
from .ties import tied

MOST_PARTS = 4
_MOST_DOUBTS = 6  # that are settled by an export of their own; any more count as guards
_REFUSALS = RuntimeError, ValueError, AssertionError, IndexError  # of sizes that a model rejects


@dataclass
class Part:
    program: ExportedProgram
    region: Region
    box: Box
    objects: Objects

    def narrow(self) -> None:
        """Profiles and input checks are read off the ranges of the program's symbols."""
        inputs = value_of(user_inputs(self.program))
        for (place, axis), (low, high) in self.box.items():
            size = inputs[place].shape[axis]
            if is_dynamic(size) and (symbol := expression_of(size)).is_Symbol:
                # PyTorch takes a range of one value for a constant, and starts none below 2.
                end = max(high, low + 1, 3)
                ranges_of(size)[symbol] = value_range(max(low, 2), end)
                self.program.range_constraints[symbol] = value_range(low, end)


@dataclass
class Plan:
    parts: list[Part]
    box: Box  # the declared ranges
    planner: _Planner | None = None
    is_whole: bool = True  # whether the first part has exactly the declared sizes
    has_rest: bool = False  # whether the model takes sizes that no part has

    def heed_lowering(self, part: Part) -> None:
        """Decomposing a program can narrow its ranges, and other parts must then make up for it."""
        inputs, box = value_of(user_inputs(part.program)), dict(part.box)
        for (place, axis), (low, high) in part.box.items():
            least, most = bounds(size := inputs[place].shape[axis])
            least = 1 if least == 2 and is_dynamic(size) else least  # 2 stands for 1 as well
            if part.region.axes[place, axis].is_Symbol:
                box[place, axis] = int(max(low, least)), int(min(high, most))
        if box != part.box and self.planner:
            part.box, part.region = box, part.region.within(box)
            self.planner.cover(self)


def plan(exporter: Exporter, declared: Ranges) -> Plan:
    # A size of 1 in the example would be fixed for good.
    start = {at: max(exporter.leaves[at[0]].shape[at[1]], 2) for at in declared}
    start = {at: min(size, declared[at].max) for at, size in start.items()}
    ranges = tied(exporter, declared, start, across=False)
    try:
        trace = guards.proven(exporter, ranges, start)
    except upstream.hook("export_error") as error:
        if exporter.is_strict or "Constraints violated" not in str(error):
            raise
        trace = None
    if trace is None:
        if len({(dim.min, dim.max) for dim in declared.values()}) < len(
            {*map(repr, ranges.values())}
        ):
            ranges = tied(exporter, declared, start, across=True)
        trace = guards.unproven(exporter, ranges, start)
    if not ranges or exporter.is_strict:
        return Plan([Part(trace.program, Region({}, ()), {}, exporter.objects)], {})
    return _Planner(exporter, ranges, Grid(ranges, start)).start(trace)


class _Planner:
    def __init__(self, exporter: Exporter, ranges: Ranges, grid: Grid) -> None:
        self._exporter, self._ranges, self._grid = exporter, ranges, grid
        self._left: Any = np.True_  # the sizes that no part has yet

    def start(self, first: guards.Trace) -> Plan:
        grid = self._grid
        plan = Plan([self._part(first)], grid.box, self)
        if not grid.is_inside(plan.parts[0].region) or any(end < 3 for _, end in grid.box.values()):
            self.cover(plan)
        return plan

    def cover(self, plan: Plan) -> None:
        """Adds parts for the sizes that none has."""
        plan.is_whole, plan.has_rest, self._left = False, not self._grid.is_complete, np.True_
        for part in plan.parts:
            self._left = self._left & ~self._bounded(part).region.holds(self._grid.sizes)
        while np.any(self._left):
            trace, is_refused = self._trace_what_is_left()
            is_full = len(plan.parts) == MOST_PARTS or self._is_one_of_many(plan.parts[-1])
            if trace is None or is_full:
                plan.has_rest = not is_refused
                break
            plan.parts.append(self._bounded(self._part(trace)))
            self._left = self._left & ~plan.parts[-1].region.holds(self._grid.sizes)

    def _bounded(self, part: Part) -> Part:
        """Only ends that differ from the declared ones are added, so that the masks stay small."""
        ends = {at: span for at, span in part.box.items() if span != self._grid.box[at]}
        part.region = part.region.within(ends)
        return part

    def _part(self, trace: guards.Trace) -> Part:
        inputs, objects = value_of(user_inputs(trace.program)), self._exporter.objects
        sizes = {at: inputs[at[0]].shape[at[1]] for at in self._ranges}
        axes = {
            at: expression_of(n) if is_dynamic(n) else sympy.Integer(int(n))
            for at, n in sizes.items()
        }
        region = Region(axes, [*trace.guards, *self._confirmed(trace, axes)])
        own = region.holds(self._grid.sizes) & self._left
        examples = tree_leaves(trace.program.example_inputs)
        box = self._grid.box_of(own) if np.any(own) else {}
        for at in axes:  # a grid that is only a sample may lack the example
            size = examples[at[0]].shape[at[1]]
            box[at] = min(size, *box.get(at, [size])), max(size, *box.get(at, [size]))
        return Part(trace.program, region, box, objects)

    def _confirmed(self, trace: guards.Trace, axes: Mapping[Axis, Any]) -> list[Any]:
        """The doubts that matter. Where one is false, a trace at that size gives other values."""
        found: list[Any] = []
        trials = 0
        for doubt in dict.fromkeys(trace.doubts):
            inside = Region(axes, [*trace.guards, *found]).holds(self._grid.sizes) & self._left
            if np.any(false := inside & ~Region(axes, [doubt]).holds(self._grid.sizes)):
                trials += 1
                if trials > _MOST_DOUBTS or not self._agrees(trace, self._grid.point(false, 0)):
                    found.append(doubt)
        return found

    def _agrees(self, trace: guards.Trace, sizes: Mapping[Axis, int]) -> bool:
        examples = self._exporter.examples(sizes)
        try:
            want = _effects(self._exporter.export({}, sizes), examples)
        except Exception as error:
            return type(error) in _REFUSALS  # then no answer is the right one
        try:
            got = _effects(trace.program, examples)
        except _REFUSALS:
            return False
        return len(got) == len(want) and all(map(_is_close, got, want))

    def _trace_what_is_left(self) -> tuple[guards.Trace | None, bool]:
        """The trace, or else whether the model itself has refused each size that was tried."""
        errors = []
        for place in (0.5, 0, 1):
            sizes = self._grid.point(self._left, place)
            ranges = {at: dim for at, dim in self._ranges.items() if sizes[at] > 1}
            try:
                return guards.unproven(self._exporter, ranges, sizes), False
            except Exception as error:
                errors.append(type(error))
        return None, set(errors) <= set(_REFUSALS)

    def _is_one_of_many(self, part: Part) -> bool:
        """As where the model loops over a length. A few more fixed sizes would help nobody."""
        spans = ((part.box[at], high - low) for at, (low, high) in self._grid.box.items())
        return any(1 < low == high and width >= 2 * MOST_PARTS for (low, high), width in spans)


def _effects(program: ExportedProgram, examples: Any) -> list[Any]:
    """The outputs of a call, and its inputs and buffers afterwards. It changes nothing real."""
    module, (args, kwargs) = program.module(check_guards=False), copy.deepcopy(examples)
    buffers = {name: buffer.clone() for name, buffer in sorted(module.named_buffers())}
    gpus = {x.device for x in tree_leaves(examples) if isinstance(x, torch.Tensor) and x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus):
        outputs = torch.func.functional_call(module, buffers, tuple(args), kwargs)
    return tree_leaves((outputs, args, kwargs, buffers))


def _is_close(got: Any, want: Any) -> bool:
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return type(got) is type(want) and bool(got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    limit = max(2 * torch.finfo(want.dtype).eps, 1e-5) * float(want.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, want, rtol=0, atol=limit, equal_nan=True)
