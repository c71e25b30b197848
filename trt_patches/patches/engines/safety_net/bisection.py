"""Finds the node at which a build starts to fail, when TensorRT names none."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule, Node

from trt_patches.fx.nodes import tensors_of, value_of


def first_failing(module: GraphModule, builds: Callable[[GraphModule], bool]) -> Node:
    """The whole module is known to fail."""
    calls: list[Node] = [n for n in module.graph.nodes if n.op == "call_function"]
    calls = list(filter(_has_a_result, calls)) or calls
    fails = bisect.bisect_left(calls[:-1], True, key=lambda last: not builds(_prefix(module, last)))
    return calls[fails]


def _has_a_result(node: Node) -> bool:
    return node.target is not operator.getitem and bool(tensors_of(node))


def _prefix(module: GraphModule, last: Node) -> GraphModule:
    """It has the same inputs, and returns every tensor that the rest would read."""
    graph, copies, beyond = Graph(), dict[Node, Node](), False
    for node in module.graph.nodes:
        is_part = node.target is operator.getitem and node.args[0] in copies
        if not beyond or is_part or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
        beyond = beyond or node is last
    live = [
        ours
        for node, ours in copies.items()
        if node.op == "call_function"
        and isinstance(value_of(node), torch.Tensor)
        and any(user not in copies for user in node.users)
    ]
    graph.output(tuple(live))
    return GraphModule(module, graph)
