"""Runs a model and its compiled form side by side."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_patches.errors import one_line
from trt_patches.patching import installed
from trt_patches.upstream.pytorch import tree_map_only

from .compare import Tolerance, compare
from .placement import Placement, placement
from .probe import Probe
from .report import Report, SampleResult
from .samples import Sample, at_other_sizes, parse
from .snapshot import Snapshot, buffers_of, overwrite, preserved

Model = Callable[..., Any]
_TF32_EPSILON = 2**-10  # engines multiply float32 matrices in TF32


def verify(
    model: Model | ExportedProgram,
    compiled: Model,
    samples: Any = None,
    *,
    sizes: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Compares outputs, inputs after the call and buffers with eager PyTorch.

    `samples` is a list, each item a tuple of arguments, a dict of keywords or one tensor. They run
    in order, so state carries over, and afterwards everything is as it was. An exported program
    needs none: it has its example. `sizes` adds its smallest, its largest and an odd size, and is
    on when there are no samples. Integers must be equal; floats must be within `rtol` and `atol`
    as in `torch.isclose`, or by default within what rounding explains.
    """
    program = model if isinstance(model, ExportedProgram) else None
    eager: Model = model.module() if isinstance(model, ExportedProgram) else model
    if not callable(eager) or not callable(compiled):
        raise TypeError("verify takes a model or an exported program, and then a compiled module")
    if program is None and (sizes or samples is None):
        raise ValueError(
            "pass samples, or as the model the exported program, which knows its sizes"
        )
    given = parse(program.example_inputs if program and samples is None else samples, eager)
    made_up = program and (samples is None if sizes is None else sizes)
    others = list(at_other_sizes(program, given[0])) if program and made_up else []

    with preserved(eager, compiled):
        pair = _Pair(eager, compiled)
        where, tolerance = pair.survey(given[0], Tolerance(rtol, atol))
        results = [pair.run(f"sample {n}", sample, tolerance) for n, sample in enumerate(given)]
        for label, sample in others:
            if refusal := pair.refusal(sample):
                results.append(SampleResult(label, str(sample), skipped=refusal))
            else:
                results.append(pair.run(label, sample, tolerance))
    return Report(tuple(results), where.engines, where.pytorch_ops, tuple(installed.active()))


class _Pair:
    """Each side has a history of its own, even where the two share buffers."""

    def __init__(self, eager: Model, compiled: Model) -> None:
        self._eager, self._compiled = eager, compiled
        own = buffers_of(compiled)
        for name, buffer in buffers_of(eager).items():  # earlier calls may have parted them
            if name in own and own[name].shape == buffer.shape:
                overwrite(own[name], buffer)
        self._states = dict.fromkeys(("eager", "compiled"), Snapshot(eager, compiled))
        # Once freed, eager's results could be found in memory by an engine that writes nothing.
        self._held: deque[Any] = deque(maxlen=2)

    def survey(self, sample: Sample, tolerance: Tolerance) -> tuple[Placement, Tolerance]:
        def attempt() -> None:
            with contextlib.suppress(Exception):  # the real run reports it
                self._call("compiled", sample)

        if not isinstance(self._compiled, torch.fx.GraphModule):
            attempt()  # torch.compile compiles now
        where, probe = placement(self._compiled, attempt), Probe()
        with contextlib.suppress(Exception):  # it only refines the tolerance
            self._call("eager", sample, probe)
        epsilon = max(probe.epsilon, where.autocast_epsilon, _TF32_EPSILON if probe.products else 0)
        return where, replace(tolerance, epsilon=epsilon, products=probe.products)

    def refusal(self, sample: Sample) -> str | None:
        try:
            self._call("eager", sample, Probe())
        except Exception as error:
            return one_line(error)
        return None

    def run(self, label: str, sample: Sample, tolerance: Tolerance) -> SampleResult:
        want = self._effects("eager", sample)
        try:
            got = self._effects("compiled", sample)
        except Exception as error:
            return SampleResult(label, str(sample), error=one_line(error))
        found = (c for what in want for c in compare(what, want[what], got.get(what), tolerance))
        return SampleResult(label, str(sample), tuple(found))

    def _call(self, side: str, sample: Sample, probe: Probe | None = None) -> tuple[Any, Sample]:
        self._states[side].restore()
        inputs = sample.copy()
        function = self._eager if side == "eager" else self._compiled
        with probe or contextlib.nullcontext():
            output = function(*inputs.args, **inputs.kwargs)
        if side == "eager":
            self._held.append(output)
        return output, inputs

    def _effects(self, side: str, sample: Sample) -> dict[str, Any]:
        output, inputs = self._call(side, sample)
        own = buffers_of(self._compiled) if side == "compiled" else {}
        effects = {"output": output, "input": inputs.args, "keyword": inputs.kwargs}
        effects |= {f"buffer {k}": own.get(k, v) for k, v in buffers_of(self._eager).items()}
        self._states[side] = Snapshot(self._eager, self._compiled)
        copies: dict[str, Any] = tree_map_only(torch.Tensor, torch.clone, effects)
        return copies
