"""The search for the operator at which a build, or its result, starts to be wrong."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch.fx import Node

_MOST_SKIPS = 4  # in a row


class Found(NamedTuple):
    node: Node
    also_possible: Sequence[Node]  # earlier ones, at which the graph could not be cut


def first_failing(operators: Sequence[Node], fails: Callable[[int], bool | None]) -> Found:
    """Bisects over the prefixes of a graph that is known to fail as a whole.

    `fails(count)` tries the first `count` operators. It returns None where the cut has a fault of
    its own, and a neighbouring cut is then tried. A fault that takes several fused operators shows
    at the last of them.
    """
    good, bad = 0, len(operators)
    skipped: set[int] = set()
    streak = 0
    while streak < _MOST_SKIPS and (left := [n for n in range(good + 1, bad) if n not in skipped]):
        count = left[len(left) // 2]
        failed = fails(count)
        streak = streak + 1 if failed is None else 0
        if failed is None:
            skipped.add(count)
        elif failed:
            bad = count
        else:
            good = count
    return Found(operators[bad - 1], operators[good : bad - 1])


def named_in(message: str, nodes: Iterable[Node]) -> list[Node]:
    """The nodes that a TensorRT message names. Layers are named after their nodes."""
    words = set(re.findall(r"(?<=[\[/])\w+", message))
    return [n for n in nodes if any(re.fullmatch(rf"{n.name}(_[^\d].*)?", w) for w in words)]
