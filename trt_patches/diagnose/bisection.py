"""Finds the first operator whose TensorRT result departs from eager PyTorch."""

from __future__ import annotations

import math
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import one_line
from trt_patches.fx.nodes import describe
from trt_patches.fx.spelling import operator_names
from trt_patches.patching.edits import Edits
from trt_patches.patching.values import several
from trt_patches.upstream.pytorch import OpOverload, tree_map

from .prefix import LAST, operators, prefix, whole
from .samples import Sample
from .verification import verify

_MOST_SKIPS = 4  # in a row


@dataclass(frozen=True, repr=False)
class Location:
    """True if an operator was found. Otherwise the model agrees with eager, and `builds` is 1."""

    builds: int
    problem: str | None = None
    node: str | None = None  # its name in the exported program
    operator: str | None = None
    call: str | None = None  # with types and shapes
    module_path: str | None = None
    source: str | None = None  # file:line
    code: str | None = None
    torch_executed_ops: tuple[str, ...] = ()
    avoided: bool = False  # whether the whole model was right with that setting
    remaining: str | None = None  # if not, the problem with that setting
    also_possible: tuple[str, ...] = ()  # earlier nodes, at which the program could not be cut

    def __bool__(self) -> bool:
        return self.node is not None

    def __repr__(self) -> str:
        if not self:
            return "The compiled model agrees with eager PyTorch on these inputs."
        setting = f"torch_executed_ops={set(self.torch_executed_ops)}"
        lines = [
            f"First departure from eager PyTorch, after {self.builds} builds: {self.call}",
            f"problem: {self.problem}",
            f"module: {self.module_path or 'the model itself'}",
            f"source: {self.source}: {self.code}" if self.source else "source: not recorded",
            f"avoid it with {setting}"
            if self.avoided
            else f"{setting} is not enough: {self.remaining}",
        ]
        if self.also_possible:
            lines.append(f"it may start earlier, at {', '.join(self.also_possible)}")
        return "\n  ".join(lines)


def locate(
    exported_program: ExportedProgram,
    inputs: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool = True,
    **options: Any,
) -> Location:
    """Bisects over the program's operators, compiling each prefix with `options`.

    `inputs` is one sample on which the compiled model is wrong or fails to build, and `rtol` and
    `atol` are those of `verify`. Progress goes to standard error.
    """
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(
            f"locate takes a result of torch.export.export, not {type(exported_program).__name__}"
        )
    nodes = operators(exported_program)
    trials = _Trials(Sample.of(inputs), options, rtol, atol, progress, len(nodes))
    symptom = trials.run("the whole program", whole(exported_program))
    if symptom.problem is None:
        return Location(trials.builds)
    if not nodes:
        raise ValueError(f"the program has no operators, yet {symptom.problem}")

    good, bad, found = -1, len(nodes) - 1, symptom
    skipped: set[int] = set()
    streak = 0
    while streak < _MOST_SKIPS and (left := [i for i in range(good + 1, bad) if i not in skipped]):
        cut = left[len(left) // 2]
        label = f"operators 1 to {cut + 1} of {len(nodes)}"
        outcome = trials.run(label, prefix(exported_program, nodes[cut]))
        streak = streak + 1 if outcome.crashed and not symptom.crashed else 0
        if streak:  # the cut's own doing: the whole program builds
            skipped.add(cut)
        elif outcome.problem is None:
            good = cut
        else:
            bad, found = cut, outcome

    culprit = nodes[bad]
    if found is symptom:
        found = trials.run("the last operator", prefix(exported_program, culprit))
    names = found.lowered or operator_names(culprit.target)
    remedy = trials.run("that operator in PyTorch", whole(exported_program), names)
    source, code = _source(culprit)
    return Location(
        builds=trials.builds,
        problem=found.problem or symptom.problem,
        node=culprit.name,
        operator=str(culprit.target),
        call=describe(culprit),
        module_path=[("", ""), *culprit.meta.get("nn_module_stack", {}).values()][-1][0],
        source=source,
        code=code,
        torch_executed_ops=tuple(sorted(map(str, names))),
        avoided=remedy.problem is None,
        remaining=remedy.problem,
        also_possible=tuple(node.name for node in nodes[good + 1 : bad]),
    )


@dataclass(frozen=True)
class _Outcome:
    problem: str | None
    crashed: bool
    lowered: set[str]  # what the last operator of a prefix became


class _Trials:
    def __init__(
        self,
        sample: Sample,
        options: dict[str, Any],
        rtol: float | None,
        atol: float | None,
        progress: bool,
        count: int,
    ) -> None:
        self._sample, self._rtol, self._atol, self._progress = sample, rtol, atol, progress
        # A short prefix must not be left to PyTorch for being short.
        self._options = options | {"min_block_size": 1, "require_full_compilation": False}
        self._options["pass_through_build_failures"] = True  # nor one that fails
        self._expected = math.ceil(math.log2(max(count, 1))) + 2
        self.builds = 0

    def run(self, label: str, program: ExportedProgram, avoid: set[Any] | None = None) -> _Outcome:
        self.builds += 1
        self._say(f"locate: build {self.builds} of about {self._expected}, {label}: ")
        eager = program.module()
        lowered: list[GraphModule] = []
        problem: str | None
        try:
            compiled = self._compile(program, avoid, lowered)
        except Exception as error:
            if self.builds == 1 and not lowered:  # before lowering: a bad option or input
                raise
            problem, crashed = f"the build raised {one_line(error)}", True
        else:
            if self._options.get("enable_autocast"):  # the stock one may return half precision
                for module in (eager, compiled):
                    module.register_forward_hook(lambda _, args, result: tree_map(_widened, result))
            sample = (self._sample.args, self._sample.kwargs)
            [result] = verify(eager, compiled, [sample], rtol=self._rtol, atol=self._atol).samples
            problem, crashed = next(iter(result.problems), None), result.error is not None
        self._say("fails\n" if crashed else "differs\n" if problem else "agrees\n")
        ops = (
            n.target for gm in lowered for n in gm.graph.nodes if LAST in n.meta.get("custom", {})
        )
        return _Outcome(
            problem, crashed, {f"torch.ops.{op}" for op in ops if isinstance(op, OpOverload)}
        )

    def _compile(
        self, program: ExportedProgram, avoid: set[Any] | None, lowered: list[GraphModule]
    ) -> Any:
        def watch(inner: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
            lowered.append(gm)  # the passes edit it in place
            return inner(gm, *args, **kwargs)

        options, sample = dict(self._options), self._sample.copy()
        if avoid:
            theirs = several(options.get("torch_executed_ops"))
            options["torch_executed_ops"] = {*theirs, *avoid}
        with Edits() as edits:
            edits.intercept(upstream.hook("post_lowering"), watch)
            compile_program = upstream.hook("dynamo.compile")
            return compile_program(
                program, arg_inputs=sample.args, kwarg_inputs=sample.kwargs, **options
            )

    def _say(self, text: str) -> None:
        if self._progress:
            print(text, end="", file=sys.stderr, flush=True)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _source(node: Node) -> tuple[str | None, str | None]:
    """The innermost frame that is not PyTorch's own."""
    frames = re.findall(
        r'File "(.+?)", line (\d+).*\n?(?! *File )(.*)', node.meta.get("stack_trace") or ""
    )
    theirs = [f for f in frames if not f[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    for file, line, code in (theirs or frames)[-1:]:
        return f"{file}:{line}", code.strip()
    return None, None
