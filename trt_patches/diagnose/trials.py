"""Compiles variants of one program, and verifies each."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.errors import is_out_of_memory, one_line
from trt_patches.patching.compilation import during
from trt_patches.patching.edits import Edits
from trt_patches.reference.tolerance import Tolerance
from trt_patches.upstream.pytorch import OpOverload, tree_map

from .prefix import LAST
from .samples import Sample
from .verification import verify

# Neither a short prefix nor a failing node may be left to PyTorch.
FORCED = {
    "min_block_size": 1,
    "require_full_compilation": False,
    "pass_through_build_failures": True,
}


@dataclass(frozen=True)
class Outcome:
    problem: str | None
    crashed: bool
    lowered: set[str]  # what the last operator of a prefix became
    failing: int = 0  # the place of the first sample with a problem


class Trials:
    def __init__(self, caller: str, tolerance: Tolerance, progress: bool) -> None:
        self._caller, self._tolerance, self._progress = caller, tolerance, progress
        self.builds = 0
        self.earlier: list[Sample] = []  # run before each trial's samples, and not judged

    def run(
        self,
        label: str,
        program: ExportedProgram,
        samples: Sequence[Sample],
        options: Mapping[str, Any],
    ) -> Outcome:
        self.announce(label)
        eager = program.module()
        lowered: list[GraphModule] = []
        problem: str | None
        compiled, problem = self.compile(program, samples[0], {**options, **FORCED}, lowered)
        crashed, failing = problem is not None, 0
        if not crashed:
            if options.get("enable_autocast"):  # the upstream one may return half precision
                for module in (eager, compiled):
                    module.register_forward_hook(lambda _, args, result: tree_map(_widened, result))
            limits: dict[str, Any] = {"rtol": self._tolerance.rtol, "atol": self._tolerance.atol}
            calls = [(each.args, each.kwargs) for each in (*self.earlier, *samples)]
            results = verify(eager, compiled, calls, **limits).samples[len(self.earlier) :]
            failing = next((n for n, result in enumerate(results) if result.problems), 0)
            result = results[failing]
            problem, crashed = next(iter(result.problems), None), result.error is not None
        self.say("fails" if crashed else "differs" if problem else "agrees")
        nodes = (node for gm in lowered for node in gm.graph.nodes)
        ops = (node.target for node in nodes if LAST in node.meta.get("custom", {}))
        names = {f"torch.ops.{op}" for op in ops if isinstance(op, OpOverload)}
        return Outcome(problem, crashed, names, failing)

    def compile(
        self,
        program: ExportedProgram,
        sample: Sample,
        options: Mapping[str, Any],
        lowered: list[GraphModule],
    ) -> tuple[Any, str | None]:
        """The module, or what went wrong. `lowered` gets the graphs that reached the passes."""

        def watch(inner: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
            lowered.append(gm)  # the passes edit it in place
            return inner(gm, *args, **kwargs)

        inputs = sample.copy()
        try:
            with Edits() as edits, during(unchecked=f"{self._caller} verifies the model"):
                edits.intercept(upstream.hook("post_lowering"), watch)
                compile_program = upstream.hook("dynamo.compile")
                given = {"arg_inputs": inputs.args, "kwarg_inputs": inputs.kwargs}
                return compile_program(program, **given, **options), None
        except Exception as error:
            is_bad_input = self.builds == 1 and not lowered
            if is_bad_input or is_out_of_memory(error):
                self.say("fails")
                raise
            return None, f"the build raised {one_line(error)}"

    def announce(self, label: str) -> None:
        self.builds += 1
        self.say(f"{self._caller}: build {self.builds}, {label}:", end=" ")

    def say(self, text: str, end: str = "\n") -> None:
        if self._progress:
            print(text, end=end, file=sys.stderr, flush=True)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
