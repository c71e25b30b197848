"""Finds the option or the first operator by which a model departs from eager PyTorch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trt_patches.fx.nodes import describe
from trt_patches.fx.spelling import operator_names
from trt_patches.patching.values import several

from .location import Location
from .prefix import operators, prefix, whole
from .samples import Sample
from .tolerance import Tolerance
from .trials import FORCED, Outcome, Trials

_MOST_SKIPS = 4  # in a row
# They say where a model runs, or only ever make it more exact.
_INNOCENT = (
    "device",
    "target_compute_capabilities",
    "disable_tf32",
    "torch_executed_ops",
    "torch_executed_modules",
)


def locate(
    exported_program: ExportedProgram,
    inputs: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
    **options: Any,
) -> Location:
    """Tries the model without `options`, then bisects over its operators by compiling prefixes.

    `inputs` is one sample on which the compiled model is wrong or fails to build, and `rtol` and
    `atol` are those of `verify`. Progress goes to standard error.
    """
    check_program("locate", exported_program)
    trials, sample = Trials("locate", Tolerance(rtol, atol), progress), Sample.of(inputs)
    fault = find(trials, exported_program, sample, options)
    if fault is None:
        return Location(trials.builds)
    if fault.node is None:
        return Location(trials.builds, fault.problem, options=fault.options, avoided=True)
    avoiding = extended(options, "torch_executed_ops", fault.operators)
    remedy = trials.run("that operator in PyTorch", whole(exported_program), sample, avoiding)
    return replace(
        fault.location(trials.builds), avoided=remedy.problem is None, remaining=remedy.problem
    )


def check_program(caller: str, program: Any) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"{caller} takes a result of torch.export.export, not {type(program).__name__}"
        )


def extended(options: Mapping[str, Any], name: str, more: Iterable[Any]) -> dict[str, Any]:
    theirs = options.get(name) or ()
    is_pattern = isinstance(theirs, str) and name == "autocast_excluded_nodes"  # may hold commas
    return {**options, name: {*([theirs] if is_pattern else several(theirs)), *more}}


@dataclass(frozen=True)
class Fault:
    problem: str
    options: tuple[str, ...] = ()  # without which the model is right
    node: Node | None = None
    operators: tuple[str, ...] = ()  # what the node is lowered to
    also_possible: tuple[str, ...] = ()

    def location(self, builds: int) -> Location:
        if self.node is None:
            return Location(builds, self.problem, options=self.options)
        source, code = _source(self.node)
        return Location(
            builds=builds,
            problem=self.problem,
            node=self.node.name,
            operator=str(self.node.target),
            call=describe(self.node),
            module_path=module_path(self.node),
            source=source,
            code=code,
            torch_executed_ops=self.operators,
            also_possible=self.also_possible,
            options=self.options,
        )


def find(
    trials: Trials, program: ExportedProgram, sample: Sample, options: Mapping[str, Any]
) -> Fault | None:
    # An engine can be right at the first size that it is called with, and wrong at any other.
    example = Sample.of(program.example_inputs) if program.example_inputs else sample
    trials.earlier = [example] if program.range_constraints and str(example) != str(sample) else []
    symptom = trials.run("the whole program", whole(program), sample, options)
    if symptom.problem is None:
        return None
    guilty = _guilty_options(trials, program, sample, options)
    if guilty and not any(map(is_about_precision, guilty)):
        return Fault(symptom.problem, guilty)
    return replace(_bisect(trials, program, sample, options, symptom), options=guilty)


def is_about_precision(option: str) -> bool:
    """Such an option is wanted, so the question is which node cannot bear it."""
    return "autocast" in option or "precision" in option


def _guilty_options(
    trials: Trials, program: ExportedProgram, sample: Sample, options: Mapping[str, Any]
) -> tuple[str, ...]:
    """As few as must go for the model to be right. None, if it is wrong without them all."""
    suspects = [name for name in options if name not in _INNOCENT and name not in FORCED]
    precision = tuple(filter(is_about_precision, suspects))  # these make sense only together
    groups = [*((name,) for name in suspects if name not in precision), *filter(None, [precision])]

    def is_right_without(dropped: list[tuple[str, ...]]) -> bool:
        names = [name for group in dropped for name in group]
        rest = {name: value for name, value in options.items() if name not in names}
        return not trials.run(f"without {', '.join(names)}", whole(program), sample, rest).problem

    if not groups or not is_right_without(groups):
        return ()
    for group in reversed(groups):
        fewer = [other for other in groups if other != group]
        groups = fewer if fewer and is_right_without(fewer) else groups
    return tuple(name for group in groups for name in group)


def _bisect(
    trials: Trials,
    program: ExportedProgram,
    sample: Sample,
    options: Mapping[str, Any],
    symptom: Outcome,
) -> Fault:
    nodes = operators(program)
    if not nodes:
        raise ValueError(f"the program has no operators, yet {symptom.problem}")
    good, bad, found = -1, len(nodes) - 1, symptom
    skipped: set[int] = set()
    streak = 0
    while streak < _MOST_SKIPS and (left := [i for i in range(good + 1, bad) if i not in skipped]):
        cut = left[len(left) // 2]
        label = f"operators 1 to {cut + 1} of {len(nodes)}"
        outcome = trials.run(label, prefix(program, nodes[cut]), sample, options)
        streak = streak + 1 if outcome.crashed and not symptom.crashed else 0
        if streak:  # the cut's own doing: the whole program builds
            skipped.add(cut)
        elif outcome.problem is None:
            good = cut
        else:
            bad, found = cut, outcome

    culprit = nodes[bad]
    if found is symptom:
        found = trials.run("the last operator", prefix(program, culprit), sample, options)
    return Fault(
        str(found.problem or symptom.problem),
        node=culprit,
        operators=tuple(sorted(map(str, found.lowered or operator_names(culprit.target)))),
        also_possible=tuple(node.name for node in nodes[good + 1 : bad]),
    )


def module_path(node: Node) -> str:
    return str([("", ""), *node.meta.get("nn_module_stack", {}).values()][-1][0])


def _source(node: Node) -> tuple[str | None, str | None]:
    """The innermost frame that is not PyTorch's own."""
    frames = re.findall(
        r'File "(.+?)", line (\d+).*\n?(?! *File )(.*)', node.meta.get("stack_trace") or ""
    )
    theirs = [f for f in frames if not f[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    for file, line, code in (theirs or frames)[-1:]:
        return f"{file}:{line}", code.strip()
    return None, None
