"""Finds the nodes of a wrong engine that must fall back to PyTorch."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from trt_patches.errors import ConversionError, is_out_of_memory
from trt_patches.fx.nodes import describe, source_of
from trt_patches.mending.partition import Partition
from trt_patches.mending.search import first_failing
from trt_patches.reference.indices import Guard
from trt_patches.reference.replay import Replay
from trt_patches.upstream import compiled as stock

from .script import script
from .trial import Call, Failure, Skipped, Trial

_WINDOWS = (1, 2, 3, 4, 6, 8, 12, 16, 32)  # numbers of operators that a short script may have
_MOST_SEARCHES = 24  # in one compile
_MOST_REPEATS = 4  # of a fault at one line, before it is taken to be in every layer
_MOST_STALLS = 3  # searches in a row that blame an engine's very first operator


@dataclass(frozen=True)
class Finding:
    nodes: Sequence[Node]
    failure: Failure
    script: str
    is_whole: bool = False  # no smaller set of nodes was found


@dataclass
class Blame:
    """The searches of one compile."""

    searches: int = 0
    builds: int = 0
    stalls: int = 0
    lines: Counter[object] = field(default_factory=Counter)

    def find(self, partition: Partition, calls: Sequence[Call], failure: Failure) -> Finding:
        nodes = partition.operators
        self.searches += 1
        if self.searches > _MOST_SEARCHES or self.stalls >= _MOST_STALLS:
            self.stalls = 0
            everything = [n for n in partition.module.graph.nodes if n.op == "call_function"]
            return Finding(everything, failure, "", is_whole=True)
        _say(f"an engine of {len(nodes)} operators is wrong {failure}")
        calls = _up_to(calls, failure.call)

        def fails(count: int) -> bool | None:
            found = self._try(partition, calls, nodes[:count], f"operators 1 to {count}")
            return None if found is None else found.failure is not None

        culprit = first_failing(nodes, fails).node
        end = nodes.index(culprit) + 1
        self.stalls = self.stalls + 1 if end == 1 else 0
        shown = self._shortest(partition, calls, nodes[:end]) or _Shown(partition, calls, failure)
        others = [node for node in nodes[end:] if node.target == culprit.target]
        self.lines[_line(culprit)] += 1
        if len(shown.part.operators) == 1:  # its converter is at fault, and may be again
            others = [node for node in others if self._fails_alone(partition, calls, node)]
        elif self.lines[_line(culprit)] >= _MOST_REPEATS:
            others = [node for node in others if _line(node) == _line(culprit)]
        else:
            others = []
        failure = shown.failure or failure
        return Finding([culprit, *others], failure, script(shown.part, shown.calls, failure))

    def _shortest(
        self, partition: Partition, calls: Sequence[Call], nodes: Sequence[Node]
    ) -> _Shown | None:
        """The fewest of the last operators that show the fault on their own."""
        for count in [*(n for n in _WINDOWS if n < len(nodes)), len(nodes)]:
            label = f"operators {len(nodes) - count + 1} to {len(nodes)}"
            if (found := self._try(partition, calls, nodes[-count:], label)) and found.failure:
                return found
        return None

    def _fails_alone(self, partition: Partition, calls: Sequence[Call], node: Node) -> bool:
        found = self._try(partition, calls, [node], describe(node))
        return bool(found and found.failure)

    def _try(
        self, whole: Partition, calls: Sequence[Call], nodes: Sequence[Node], label: str
    ) -> _Shown | None:
        """None if these nodes cannot be built or judged on their own."""
        self.builds += 1
        part, inputs = whole.part(nodes)
        reaching, replay = [], Replay(whole.module, stock.device_of(whole.settings))
        for call in calls:
            with Skipped().on_error(call.label), Guard(call.trusted):
                reaching.append(replace(call, inputs=replay.values(call.inputs, inputs)))
        shown = None
        try:
            trial = Trial(part, part.build(), reaching)
            shown = _Shown(part, reaching, trial.failure()) if trial.expected else None
        except Exception as error:
            is_the_cuts = isinstance(error, ConversionError) or stock.could_not_start(error)
            if is_out_of_memory(error) or not (is_the_cuts or type(error) is RuntimeError):
                raise
        verdict = "cannot be tried" if shown is None else "wrong" if shown.failure else "right"
        _say(f"build {self.builds}, {label}: {verdict}")
        return shown


@dataclass(frozen=True)
class _Shown:
    part: Partition
    calls: Sequence[Call]
    failure: Failure | None


def _up_to(calls: Sequence[Call], failing: Call) -> list[Call]:
    """An engine can be right at the first size that it is called with, and wrong at any other."""
    return list(calls[: calls.index(failing) + 1])


def _line(node: Node) -> object:
    return node.target, source_of(node)[0] or node


def _say(text: str) -> None:
    print(f"trt_patches: self_check: {text}", file=sys.stderr, flush=True)
