"""Runs a model and its compiled form side by side."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_patches.errors import one_line, strict
from trt_patches.fx.marks import RECORD
from trt_patches.patching import installed
from trt_patches.reference.arithmetic import Coarser, Wider
from trt_patches.reference.probe import Probe
from trt_patches.reference.tolerance import TF32_EPSILON, Tolerance
from trt_patches.upstream.specialization import kernels, kinds_of

from . import compare as comparing
from .placement import Placement, placement
from .ranges import Sized, exported, has_specs, over_ranges
from .report import Report, SampleResult
from .runs import Effects, Model, Runs, Side
from .samples import Sample, however_spelled, parse
from .snapshot import Weights, preserved

Compare = Callable[[Any, Any], Any]


def verify(
    model: Model | ExportedProgram,
    compiled: Model,
    samples: Any = None,
    *,
    inputs: Any = None,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    sizes: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    compare: Compare | None = None,
) -> Report:
    """Compares outputs, inputs after the call, buffers and written parameters with eager PyTorch.

    `samples` is a list, each item a tuple of arguments, a dict of keywords or one tensor. They run
    in order, so state carries over, and afterwards everything is as it was. In their place it takes
    the `Input` specs that the model was compiled with, and generates data. An exported program
    needs neither: it has its example. `sizes` adds the smallest, the largest and an odd size, and
    is on unless there are samples. On TensorRT-RTX, both the general and the shape-specialized
    kernels are checked.

    Integers must be equal. The error of floats against a run in higher precision may be about twice
    eager's own, unless `rtol` and `atol` set a limit as in `torch.isclose`. For the output,
    `compare(expected, actual)` may decide instead: it asserts, or returns a truth value or what is
    wrong.
    """
    eager: Model = model.module() if isinstance(model, ExportedProgram) else model
    tolerance = Tolerance(rtol, atol)
    if not callable(eager) or not callable(compiled):
        raise TypeError("verify takes a model or an exported program, and then a compiled module")
    if not (compare is None or callable(compare)):
        raise TypeError(f"compare must be a function of two outputs, not {compare!r}")
    if (one := however_spelled(inputs, arg_inputs, kwarg_inputs)) is not None:
        if samples is not None:
            raise TypeError("pass either samples or the model's inputs, not both")
        samples = [one]
    wanted = _samples(model, eager, compiled, samples, sizes)

    with preserved(eager, compiled) as weights:
        judge = _Judge(eager, compiled, tolerance, compare)
        where = judge.survey(wanted[0].sample, weights)
        passes = []
        for kind in kinds_of(where.dynamic_engines):
            with kernels(where.dynamic_engines, kind):
                passes.append(judge.run_all(wanted, kind))
    results = [
        next((r for r in both if r.problems), both[-1]) for both in zip(*passes, strict=True)
    ]
    return Report(
        tuple(results),
        where.engines,
        where.pytorch_ops,
        tuple(installed.active()),
        judged_by=judge.basis,
        changed_by=where.changed_by,
        pytorch_nodes=where.pytorch_nodes,
        needs_an_engine=strict(),
    )


def _samples(
    model: Any, eager: Model, compiled: Model, samples: Any, sizes: bool | None
) -> list[Sized]:
    is_program = isinstance(model, ExportedProgram)
    if samples is None and not is_program:
        raise ValueError("pass samples or `Input` ranges, or as the model an exported program")
    given = parse(model.example_inputs if samples is None else samples, eager)
    if has_specs(first := given[0]):
        first = Sample.of(list(samples)) if len(given) > 1 else first  # one spec for each input
        is_split = "parts" in getattr(compiled, "meta", {}).get(RECORD, ())
        source = compiled if is_split else exported("verify", model, first)
        return over_ranges(source, eager, first, sizes is not False)
    found = [Sized(f"sample {number}", sample) for number, sample in enumerate(given)]
    if samples is None if sizes is None else sizes:
        found += over_ranges(model if is_program else compiled, eager, first)
    return found


class _Judge:
    def __init__(
        self, eager: Model, compiled: Model, tolerance: Tolerance, compare: Compare | None
    ) -> None:
        self._runs, self._eager, self._compiled = Runs(eager, compiled), Side(eager), Side(compiled)
        self._tolerance, self._compare = tolerance, compare
        self._references: list[Side] = []
        self._basis = f"rtol={tolerance.rtol or 0} and atol={tolerance.atol or 0}"

    @property
    def basis(self) -> str:
        own = "your comparison for the output; for the rest, " if self._compare else ""
        return own + self._basis

    def survey(self, sample: Sample, weights: Weights) -> Placement:
        """Trial calls show what runs where, the lowest precision used, and what is written."""

        def attempt() -> None:
            with contextlib.suppress(Exception):  # the real run reports it
                self._runs.trial(self._compiled, sample)

        compiled = self._compiled.function
        if not isinstance(compiled, torch.fx.GraphModule):
            attempt()  # torch.compile compiles now
        where, probe = placement(compiled, attempt), Probe()
        with contextlib.suppress(Exception):  # likewise
            self._runs.trial(self._eager, sample, probe)
        self._runs.track_writes(weights)
        if not self._tolerance.is_explicit:
            self._choose_references(probe, where.half)
        return where

    def _choose_references(self, probe: Probe, half: torch.dtype | None) -> None:
        halves = [torch.finfo(dtype).eps for dtype in probe.floats if dtype.itemsize == 2]
        wide = torch.float32 if halves else torch.float64
        self._references = [Side(self._eager.function, Wider(wide))]
        self._basis = f"eager's own error against a run in {_name(wide)}"
        epsilon = max(halves, default=0)
        if probe.multiplies_float32 or probe.folds_in_half:
            self._references.append(Side(self._eager.function, Coarser(half)))
        if probe.folds_in_half:
            self._basis += ", allowing for folded batch norms"
        if probe.multiplies_float32:
            self._basis += f", allowing for products in {_name(half) if half else 'TF32'}"
            epsilon = max(epsilon, torch.finfo(half).eps if half else TF32_EPSILON)
        self._tolerance = replace(self._tolerance, epsilon=epsilon, products=probe.products)
        if probe.floats == {torch.float64}:
            self._estimate("no type is wider than float64")

    def _estimate(self, reason: str) -> None:
        self._references = []
        self._basis = f"an estimate of rounding from the types and the depth, since {reason}"

    def run_all(self, samples: Sequence[Sized], kind: str) -> list[SampleResult]:
        """Runs every sample, starting from the initial state."""
        self._runs.rewind()
        return [
            SampleResult(each.label, str(each.sample), skipped=each.refusal)
            if each.refusal
            else replace(self.run(each.label, each.sample), kernels=kind)
            for each in samples
        ]

    def run(self, label: str, sample: Sample) -> SampleResult:
        want = self._runs.effects(self._eager, sample)
        references = self._reference_runs(sample)
        try:
            got = self._runs.effects(self._compiled, sample)
        except Exception as error:
            return SampleResult(label, str(sample), error=one_line(error))
        found = []
        for what, leaves in want.leaves.items():
            if what == "output" and self._compare:
                found.append(comparing.compare_by(self._compare, want.output, got.output))
            else:
                ours, *others = (run.leaves.get(what, []) for run in (got, *references))
                found += comparing.compare(what, leaves, ours, others, self._tolerance)
        return SampleResult(label, str(sample), tuple(found))

    def _reference_runs(self, sample: Sample) -> list[Effects]:
        try:
            return [self._runs.effects(side, sample) for side in self._references]
        except Exception as error:
            self._estimate(f"the wider run raised {one_line(error)}")
            return []


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
