"""What a rewrite of a graph is: a rule for single matches, or a pass over the whole graph."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from trt_patches.fx.nodes import packet_of


class Purpose(enum.Enum):
    """It decides what happens when the rewrite itself fails."""

    SPEED = "the graph stays as it was"
    GUARD = "those nodes run in PyTorch"
    REQUIRED = "the compile stops"


class Match:
    """The arguments of a replacement, in which it gets a tensor or a size for each node.

    Its result stands for `replaces`, by default the matched node or the first of its results. The
    `readers` then read the result, and by default all do.
    """

    def __init__(
        self, *operands: Any, replaces: Node | None = None, readers: Sequence[Node] = ()
    ) -> None:
        self.operands, self.replaces, self.readers = operands, replaces, readers


@dataclass(frozen=True)
class Rule:
    """The replacement is plain PyTorch without writes. It may branch only on static sizes."""

    match: Callable[[Graph], Sequence[Node]]
    check: Callable[[Node], Match | None]
    replacement: Callable[..., Tensor]
    purpose: Purpose


@dataclass(frozen=True)
class Pass:
    """`run` returns whether it changed the graph. Unless it is required, it erases no node."""

    run: Callable[[GraphModule], object]
    purpose: Purpose
    guards: Callable[[Node], bool] = lambda node: False  # the nodes that are wrong without it


def calls_of(operators: Collection[Any]) -> Callable[[Graph], list[Node]]:
    """Matches the calls of some operators, which may be named with or without their overload."""
    return lambda graph: [
        node
        for node in graph.nodes
        if node.op == "call_function" and (node.target in operators or packet_of(node) in operators)
    ]
