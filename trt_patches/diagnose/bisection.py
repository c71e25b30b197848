"""Finds the option or the first operator by which a model departs from eager PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trt_patches.fx.nodes import describe, module_path, operators, source_of
from trt_patches.mending.search import first_failing
from trt_patches.patching.values import several
from trt_patches.reference.tolerance import Tolerance
from trt_patches.upstream.spelling import operator_names

from .location import Location
from .prefix import prefix, whole
from .ranges import exported, has_specs, over_ranges
from .samples import Sample, however_spelled
from .trials import FORCED, Outcome, Trials

# These options say where a model runs, or can only make it more exact.
_INNOCENT = (
    "device",
    "target_compute_capabilities",
    "disable_tf32",
    "torch_executed_ops",
    "torch_executed_modules",
)


def locate(
    exported_program: ExportedProgram | torch.nn.Module,
    inputs: Any = None,
    *,
    arg_inputs: Any = None,
    kwarg_inputs: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
    **options: Any,
) -> Location:
    """Tries the model without `options`, then bisects over its operators by compiling prefixes.

    The model is a module or an exported program. `inputs` is one sample on which it is wrong or
    fails to build, or else its `Input` ranges, in which such a sample is sought. `rtol` and `atol`
    are those of `verify`. Progress goes to standard error.
    """
    trials = Trials("locate", Tolerance(rtol, atol), progress)
    given = however_spelled(inputs, arg_inputs, kwarg_inputs)
    program, samples = program_and_samples("locate", exported_program, given, None)
    fault = find(trials, program, samples, options)
    if fault is None:
        return Location(trials.builds)
    if fault.node is None:
        return Location(trials.builds, fault.problem, options=fault.options, avoided=True)
    avoiding = extended(options, "torch_executed_ops", fault.operators)
    remedy = trials.run("that operator in PyTorch", whole(program), samples, avoiding)
    return replace(
        fault.location(trials.builds), avoided=remedy.problem is None, remaining=remedy.problem
    )


def program_and_samples(
    caller: str, model: Any, inputs: Any, sizes: bool | None
) -> tuple[ExportedProgram, list[Sample]]:
    """Returns the exported program and the samples to try.

    Unless `sizes` says otherwise, `Input` specs are tried over their ranges, and tensors at their
    own sizes.
    """
    if inputs is None:
        raise TypeError(f"{caller} needs the model's inputs: one sample, or its `Input` ranges")
    given = Sample.of(inputs)
    program, are_specs = exported(caller, model, given), has_specs(given)
    ends = are_specs if sizes is None else sizes
    made = over_ranges(program, program.module(), given, ends) if are_specs or ends else []
    return program, [given] * (not are_specs) + [each.sample for each in made if not each.refusal]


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
        source, code = source_of(self.node)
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
    trials: Trials, program: ExportedProgram, samples: Sequence[Sample], options: Mapping[str, Any]
) -> Fault | None:
    # An engine can be right at the first size that it is called with, and wrong at any other.
    example = samples[0]
    if program.range_constraints and program.example_inputs:
        example = Sample.of(program.example_inputs)
    trials.earlier = [example] if str(example) != str(samples[0]) else []
    symptom = trials.run("the whole program", whole(program), samples, options)
    if symptom.problem is None:
        return None
    samples = samples[: symptom.failing + 1]
    guilty = _guilty_options(trials, program, samples, options)
    if guilty and not any(map(is_about_precision, guilty)):
        return Fault(symptom.problem, guilty)
    return replace(_bisect(trials, program, samples, options, symptom), options=guilty)


def is_about_precision(option: str) -> bool:
    """Whether the option sets the precision.

    The user wants such an option, so the search looks for the node that cannot tolerate it.
    """
    return "autocast" in option or "precision" in option


def _guilty_options(
    trials: Trials, program: ExportedProgram, samples: Sequence[Sample], options: Mapping[str, Any]
) -> tuple[str, ...]:
    """The fewest options that must be dropped for the model to be right.

    There are none if the model is still wrong with all of them dropped.
    """
    suspects = [name for name in options if name not in _INNOCENT and name not in FORCED]
    precision = tuple(filter(is_about_precision, suspects))  # these make sense only together
    groups = [*((name,) for name in suspects if name not in precision), *filter(None, [precision])]

    def is_right_without(dropped: list[tuple[str, ...]]) -> bool:
        names = [name for group in dropped for name in group]
        rest = {name: value for name, value in options.items() if name not in names}
        return not trials.run(f"without {', '.join(names)}", whole(program), samples, rest).problem

    if not groups or not is_right_without(groups):
        return ()
    for group in reversed(groups):
        fewer = [other for other in groups if other != group]
        groups = fewer if fewer and is_right_without(fewer) else groups
    return tuple(name for group in groups for name in group)


def _bisect(
    trials: Trials,
    program: ExportedProgram,
    samples: Sequence[Sample],
    options: Mapping[str, Any],
    symptom: Outcome,
) -> Fault:
    nodes = operators(program.graph)
    if not nodes:
        raise ValueError(f"the program has no operators, yet {symptom.problem}")
    outcomes: dict[Node, Outcome] = {}

    def fails(count: int) -> bool | None:
        label, last = f"operators 1 to {count} of {len(nodes)}", nodes[count - 1]
        outcome = outcomes[last] = trials.run(label, prefix(program, last), samples, options)
        return None if outcome.crashed and not symptom.crashed else outcome.problem is not None

    culprit, also_possible = first_failing(nodes, fails)
    found = outcomes.get(culprit) or trials.run(
        "the last operator", prefix(program, culprit), samples, options
    )
    return Fault(
        str(found.problem or symptom.problem),
        node=culprit,
        operators=tuple(sorted(map(str, found.lowered or operator_names(culprit.target)))),
        also_possible=tuple(node.name for node in also_possible),
    )
