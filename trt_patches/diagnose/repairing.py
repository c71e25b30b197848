"""Recompiles a program, working around one more fault each time, until it is right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trt_patches.errors import VerificationError
from trt_patches.fx.nodes import describe, module_path
from trt_patches.reference.tolerance import Tolerance

from .bisection import extended, find, program_and_samples
from .prefix import prefix, whole
from .report import Report
from .samples import Sample, however_spelled
from .trials import Trials
from .verification import Compare, verify

Options = dict[str, Any]
_MOST_MODULES = 3  # that are kept in float32 for one operator, before all its uses are


class Repair(NamedTuple):
    module: Any
    report: Report
    options: Options  # with these, a compile gives that module


def repair(
    program: ExportedProgram | torch.nn.Module,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    sizes: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    compare: Compare | None = None,
    progress: bool = True,
    **options: Any,
) -> Repair:
    """Compiles with `options`, and adds to them until `verify` passes.

    A wrong node is kept in float32 if that is enough, and else runs in PyTorch. An option that is
    at fault is dropped. The model is a module or an exported program, and `inputs` is one sample or
    its `Input` ranges. The other keywords are those of `verify` and `locate`. Raises
    `VerificationError`, with what it found, if nothing helps.
    """
    trials = Trials("repair", Tolerance(rtol, atol), progress)
    given = however_spelled(inputs, arg_inputs, kwarg_inputs)
    program, samples = program_and_samples("repair", program, given, sizes)
    calls = [(sample.args, sample.kwargs) for sample in samples]
    search = _Search(trials, program)
    while True:
        trials.announce("the model")
        module, problem = trials.compile(whole(program), samples[0], options, [])
        failing = 0
        if problem is None:
            report = verify(program, module, calls, rtol=rtol, atol=atol, compare=compare)
            if report:
                trials.say("agrees")
                return Repair(module, report, options)
            problem = report.problems[0]
            failing = next((n for n, result in enumerate(report.samples) if result.problems), 0)
        trials.say("fails" if module is None else "differs")
        del module  # its engines hold memory
        options = search.improved(options, samples[: failing + 1], problem)


class _Search:
    def __init__(self, trials: Trials, program: ExportedProgram) -> None:
        self._trials, self._program = trials, program
        self._steps: list[str] = []
        self._in_float32: Counter[Any] = Counter()  # modules, by operator

    def improved(self, options: Options, samples: Sequence[Sample], problem: str) -> Options:
        """Each step drops an option or adds a name that is new, so the search ends."""
        fault = find(self._trials, self._program, samples, options)
        if fault is None:
            raise self._failure(problem, "no operator or option is found at fault", options)
        if fault.node is None:
            rest = {name: value for name, value in options.items() if name not in fault.options}
            return self._taken(f"dropped {', '.join(fault.options)}", rest)
        for advice, remedy in self._remedies(fault.node, fault.operators, options):
            cut = prefix(self._program, fault.node)
            if remedy != options and not self._trials.run(advice, cut, samples, remedy).problem:
                return self._taken(f"{describe(fault.node)}: {advice}", remedy)
        where = f"running {describe(fault.node)} in PyTorch does not help: {fault.problem}"
        raise self._failure(problem, where, options)

    def _remedies(
        self, node: Node, operators: tuple[str, ...], options: Options
    ) -> Iterator[tuple[str, Options]]:
        """The changes of options to try, cheapest first."""
        in_pytorch = extended(options, "torch_executed_ops", operators)
        in_pytorch.pop("require_full_compilation", None)
        if not (options.get("enable_autocast") or options.get("enabled_precisions")):
            yield "that operator in PyTorch", in_pytorch
            return
        self._in_float32[node.target] += 1
        if (path := module_path(node)) and self._in_float32[node.target] <= _MOST_MODULES:
            pattern = f"{re.escape(path)}$"
            yield f"{path} in float32", extended(options, "autocast_excluded_nodes", [pattern])
        yield "that operator in float32", extended(options, "autocast_excluded_ops", operators)
        yield "that operator in PyTorch", in_pytorch
        yield "both", extended(in_pytorch, "autocast_excluded_ops", operators)

    def _taken(self, step: str, options: Options) -> Options:
        self._steps.append(step)
        self._trials.say(f"repair: {step}")
        return options

    def _failure(self, problem: str, finding: str, options: Mapping[str, Any]) -> VerificationError:
        lines = [f"problem: {problem}", f"finding: {finding}"]
        lines += [f"done so far: {step}" for step in self._steps]
        head = f"The model could not be repaired in {self._trials.builds} builds."
        return VerificationError("\n  ".join([head, *lines, f"last options: {options}"]))
