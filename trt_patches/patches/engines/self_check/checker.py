"""Walks a partitioned module, checks each engine, and replaces those that are wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import GraphModule, Node

from trt_patches.errors import VerificationError
from trt_patches.mending.partition import Partition
from trt_patches.mending.policy import must_raise
from trt_patches.mending.splice import Split, splice
from trt_patches.pipeline import leave_to_pytorch
from trt_patches.reference.indices import Guard
from trt_patches.reference.replay import Replay

from . import report
from .blame import Blame, Finding
from .trial import Call, Skipped, Trial


@dataclass
class Checker:
    """The state of one compile."""

    partitions: WeakKeyDictionary[Any, Partition] = field(default_factory=WeakKeyDictionary)
    skipped: Skipped = field(default_factory=Skipped)
    findings: list[Finding] = field(default_factory=list)
    blame: Blame = field(default_factory=Blame)

    def engine_calls(self, compiled: GraphModule) -> dict[Node, Partition]:
        calls = compiled.graph.find_nodes(op="call_module")
        modules = {node: compiled.get_submodule(node.target) for node in calls}
        return {node: self.partitions[m] for node, m in modules.items() if m in self.partitions}

    def check(self, compiled: GraphModule, calls: Sequence[Call]) -> None:
        """Each engine gets PyTorch's activations, so no error is handed on to the next."""
        runs = {call: Replay(compiled) for call in calls}
        for call, run in runs.items():
            run.start(call.inputs)
        waiting = self.engine_calls(compiled)
        for node in compiled.graph.nodes:
            if not waiting:
                break
            if partition := waiting.pop(node, None):
                self._step_over_engine(compiled, node, partition, runs)
            else:
                for call, run in runs.items():
                    with self.skipped.on_error(call.label), Guard(call.trusted):
                        run.step(node)
            runs = {call: run for call, run in runs.items() if _has_passed(run, node)}
        splice(compiled)

    def _step_over_engine(
        self, compiled: GraphModule, node: Node, partition: Partition, runs: dict[Call, Replay]
    ) -> None:
        reaching = {
            replace(call, inputs=run.fetch_args_kwargs_from_env(node)[0]): run
            for call, run in runs.items()
        }
        trial = Trial(partition, compiled.get_submodule(str(node.target)), list(reaching))
        failure = trial.failure()
        self.skipped |= trial.skipped
        for call in trial.expected:
            reaching[call].finish(node, trial.outputs(call))
        if failure is None:
            return
        calls = list(trial.expected)
        del trial
        delattr(compiled, str(node.target))  # the wrong engine's memory is needed for others
        finding = self.blame.find(partition, calls, failure)
        if must_raise(partition.settings):
            raise VerificationError(report.refusal(finding))
        self.findings.append(finding)
        leave_to_pytorch(finding.nodes, f"its engine was wrong {finding.failure}")
        parts = partition.split()
        self.check(parts, calls)
        setattr(compiled, str(node.target), Split(parts))


def _has_passed(run: Replay, node: Node) -> bool:
    return node in run.env or node.op == "placeholder"
