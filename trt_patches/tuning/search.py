"""Compiles a model in a few ways, and keeps the fastest that is right."""

from __future__ import annotations

import sys
import time
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_patches import upstream
from trt_patches.diagnose import Report, verify
from trt_patches.diagnose.ranges import has_specs, over_ranges
from trt_patches.diagnose.samples import Sample, however_spelled, parse
from trt_patches.diagnose.snapshot import preserved
from trt_patches.errors import PatchError, one_line
from trt_patches.pipeline.outline import dynamic_engines
from trt_patches.upstream.specialization import SPECIALIZED, kernels

from . import choices
from .choices import Options
from .measuring import Timing, measure
from .report import Tuning, TuningReport

_PLAIN_COMPILES = 5  # the default budget
_NOISE = 0.98  # a change must bring the time below this part of the best so far
_WORTH_MORE_WEIGHTS = 0.93  # and below this, if it takes further copies of the weights


def tune(
    model: torch.nn.Module | ExportedProgram,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    samples: Any = None,
    budget: float | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Compiles with `options`, and adds to them what makes the module faster on this GPU.

    `inputs` is what `torch_tensorrt.compile` takes: one sample or its `Input` ranges. `samples` are
    the calls to time, as `verify` takes them, and by default the usual size is timed. No build
    starts that is expected to end after `budget` seconds, which by default is five times what the
    first one took. Raises `VerificationError` if the model is wrong with the options as given.
    """
    if not isinstance(model, (torch.nn.Module, ExportedProgram)):
        raise TypeError(f"tune takes a module or an exported program, not {type(model).__name__}")
    if budget is not None and not (isinstance(budget, Real) and budget > 0):
        raise ValueError(f"budget must be a positive number of seconds, not {budget!r}")
    given = however_spelled(inputs, arg_inputs, kwarg_inputs)
    given = getattr(model, "example_inputs", None) if given is None else given
    if given is None:
        raise TypeError("tune needs the model's inputs, as tensors or as `Input` ranges")
    if not _has_a_gpu():
        raise PatchError("trt_patches: tune measures on the GPU, and there is none")
    return _Search(model, Sample.of(given), progress).run(options, samples, budget)


def _has_a_gpu() -> bool:
    return torch.cuda.is_available()


@dataclass(frozen=True)
class _Built:
    label: str | None
    options: Options
    module: Any
    timing: Timing

    def label_with(self, change: str) -> str:
        return f"{self.label}, {change}" if self.label else change


class _Search:
    def __init__(self, model: Any, inputs: Sample, progress: bool) -> None:
        self._model, self._inputs, self._progress = model, inputs, progress
        self._eager = model.module() if isinstance(model, ExportedProgram) else model
        self._samples: list[Sample] = []
        self._shapes: list[choices.Shapes] = []  # of the samples, if they can get static engines
        self._trials: list[tuple[str, str]] = []
        self._longest = 0.0  # seconds of a trial, for each of its builds

    def run(self, options: Options, samples: Any, budget: float | None) -> Tuning:
        start = time.monotonic()
        self._samples = [] if samples is None else parse(samples, self._eager)
        self._say("compiling with the options as given")
        best = self._build(None, options)
        self._report = self._verify(best)
        self._report.raise_if_failed()
        first = time.monotonic() - start
        self._longest = first / choices.builds(options)
        self._deadline = start + (budget or _PLAIN_COMPILES * first)
        self._shapes = choices.listable(options, self._model, self._inputs, self._samples)
        with preserved(self._eager, None):
            eager, plain = measure(self._eager, self._samples), best.timing
        self._say(f"it takes {plain.relative_to(eager):.2f} of eager PyTorch's time")
        if choices.favours_pytorch(plain, eager):
            best = self._with_static_engines(self._with_layers_in_pytorch(eager, best))
        else:
            best = self._with_layers_in_pytorch(eager, self._with_static_engines(best))
        for label, setting in choices.builder_settings(options):
            best = self._better(best, best.label_with(label), best.options | setting) or best
        names, trials = tuple(map(str, self._samples)), tuple(self._trials)
        report = TuningReport(names, eager, plain, best.timing, best.label, trials, self._report)
        return Tuning(best.module, report, best.options)

    def _with_static_engines(self, best: _Built) -> _Built:
        for label, options in choices.static_shapes(best.options, self._shapes):
            best = self._better(best, best.label_with(label), options) or best
        return best

    def _with_layers_in_pytorch(self, eager: Timing, base: _Built) -> _Built:
        best = base
        for alternatives in choices.placements(base.options, base.timing, eager, self._shapes):
            for label, options in alternatives:
                if better := self._better(best, base.label_with(label), options):
                    best = better
                    break
        return best

    def _better(self, best: _Built, label: str, options: Options) -> _Built | None:
        """The better of the two, or None if those options could not be tried."""
        start, builds = time.monotonic(), choices.builds(options)
        if start + builds * self._longest > self._deadline:
            self._record(label, "not tried, since the budget would not last")
            return None
        limit = _WORTH_MORE_WEIGHTS if builds > choices.builds(best.options) else _NOISE
        self._say(f"trying {label}")
        better: _Built | None = best
        try:
            built = self._build(label, options)
            ratio = built.timing.relative_to(best.timing)
            outcome = f"{ratio:.2f} of the time of the best before it"
            if ratio < limit:
                if report := self._verify(built):
                    better, self._report = built, report
                else:
                    outcome += f", but it is wrong: {report.problems[0]}"
        except Exception as error:
            better, outcome = None, f"it failed with {one_line(error)}"
        self._longest = max(self._longest, (time.monotonic() - start) / builds)
        self._record(label, outcome)
        return better

    def _build(self, label: str | None, options: Options) -> _Built:
        """It is timed with the kernels that a warm service ends up with."""
        inputs = self._inputs.copy()
        given = {"arg_inputs": inputs.args, "kwarg_inputs": inputs.kwargs}
        is_program = isinstance(self._model, ExportedProgram)
        compile_model = upstream.hook("dynamo.compile" if is_program else "compile")
        module = compile_model(self._model, **given, **options)
        if not self._samples and has_specs(inputs):
            self._samples = [over_ranges(module, self._eager, inputs, ends=False)[0].sample]
        self._samples = self._samples or [self._inputs]
        engines = [engine for part in module.modules() for engine in dynamic_engines(part)]
        with preserved(None, module), kernels(engines, SPECIALIZED):
            return _Built(label, options, module, measure(module, self._samples))

    def _verify(self, built: _Built) -> Report:
        return verify(self._eager, built.module, [(s.args, s.kwargs) for s in self._samples])

    def _record(self, label: str, outcome: str) -> None:
        self._trials.append((label, outcome))
        self._say(f"{label}: {outcome}")

    def _say(self, text: str) -> None:
        if self._progress:
            print(f"tune: {text}", file=sys.stderr, flush=True)
