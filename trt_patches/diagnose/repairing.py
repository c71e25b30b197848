"""Compiles a program again and again, each time around one more fault, until it is right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.fx import Node

from trt_patches.errors import VerificationError
from trt_patches.fx.nodes import describe

from .bisection import check_program, extended, find, module_path
from .prefix import prefix, whole
from .report import Report
from .samples import Sample, at_other_sizes
from .tolerance import Tolerance
from .trials import Trials
from .verification import Compare, verify

Options = dict[str, Any]
_MOST_MODULES = 3  # that are kept in float32 for one operator, before all its uses are


class Repair(NamedTuple):
    module: Any
    report: Report
    options: Options  # with these, `torch_tensorrt.dynamo.compile` gives that module


def repair(
    program: ExportedProgram,
    inputs: Any,
    *,
    sizes: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    compare: Compare | None = None,
    progress: bool = True,
    **options: Any,
) -> Repair:
    """Compiles with `options`, and adds to them until `verify` passes.

    A wrong node is kept in float32 if that is enough, and else runs in PyTorch. An option that is
    at fault is dropped. `inputs` is one sample; the other keywords are those of `verify` and
    `locate`. Raises `VerificationError`, with what it found, if nothing helps.
    """
    check_program("repair", program)
    trials, given = Trials("repair", Tolerance(rtol, atol), progress), Sample.of(inputs)
    samples = {"sample 0": given} | dict(at_other_sizes(program, given))
    search = _Search(trials, program)
    while True:
        trials.announce("the model")
        module, problem = trials.compile(whole(program), given, options, [])
        failing = given
        if problem is None:
            sample = [(given.args, given.kwargs)]
            report = verify(
                program, module, sample, sizes=sizes, rtol=rtol, atol=atol, compare=compare
            )
            if report:
                trials.say("agrees")
                return Repair(module, report, options)
            problem = report.problems[0]
            failing = next((samples[s.label] for s in report.samples if s.problems), given)
        trials.say("fails" if module is None else "differs")
        del module  # its engines hold memory
        options = search.improved(options, failing, problem)


class _Search:
    def __init__(self, trials: Trials, program: ExportedProgram) -> None:
        self._trials, self._program = trials, program
        self._steps: list[str] = []
        self._in_float32: Counter[Any] = Counter()  # modules, by operator

    def improved(self, options: Options, sample: Sample, problem: str) -> Options:
        """Each step drops an option or adds a name that is new, so the search ends."""
        fault = find(self._trials, self._program, sample, options)
        if fault is None:
            raise self._failure(problem, "no operator or option is found at fault", options)
        if fault.node is None:
            rest = {name: value for name, value in options.items() if name not in fault.options}
            return self._taken(f"dropped {', '.join(fault.options)}", rest)
        for advice, remedy in self._remedies(fault.node, fault.operators, options):
            cut = prefix(self._program, fault.node)
            if remedy != options and not self._trials.run(advice, cut, sample, remedy).problem:
                return self._taken(f"{describe(fault.node)}: {advice}", remedy)
        where = f"running {describe(fault.node)} in PyTorch does not help: {fault.problem}"
        raise self._failure(problem, where, options)

    def _remedies(
        self, node: Node, operators: tuple[str, ...], options: Options
    ) -> Iterator[tuple[str, Options]]:
        """The cheapest first."""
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
