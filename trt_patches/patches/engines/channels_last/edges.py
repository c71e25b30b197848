"""The tensors that pass between the parts of a partitioned module, and changes to their layout."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.fx.emit import emit, recording
from trt_patches.fx.families import is_elementwise, packets
from trt_patches.fx.marks import MOVES_A_RESULT
from trt_patches.fx.nodes import constant_of, packet_of, tensors_of, value_of

aten = torch.ops.aten
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_BY_CHANNEL = packets("prelu _prelu_kernel batch_norm")


class Edge(NamedTuple):
    """A value that one part makes, and that only other parts read."""

    call: Node
    outer: Node  # that call, or the node that picks one of its results
    result: Node  # in the part that makes it
    inputs: list[Node]  # in those that read it


def edges_of(gm: GraphModule) -> Iterator[Edge]:
    for call in gm.graph.find_nodes(op="call_module"):
        results: Any = constant_of(call).graph.output_node().args[0]
        is_single = isinstance(results, Node)
        for outer in [call] if is_single else call.users:
            if all(user.op == "call_module" for user in outer.users):
                result = results if is_single else results[outer.args[1]]
                yield Edge(call, outer, result, [_input_for(outer, user) for user in outer.users])


def _input_for(argument: Node, call: Node) -> Node:
    inputs: list[Node] = constant_of(call).graph.find_nodes(op="placeholder")
    return inputs[call.args.index(argument)]


def permuted(node: Node, order: list[int]) -> Node:
    view = emit(node, aten.permute.default, node, order)
    view.meta[MOVES_A_RESULT] = True
    return view


def read_instead(node: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Gives the readers of a node `op(node, ...)` in its place."""
    readers = list(node.users)
    with node.graph.inserting_before(min(readers)):
        new = emit(node, op, node, *args, **kwargs)
    node.replace_all_uses_with(new, readers.__contains__)
    return new


def pass_channels_last(edge: Edge) -> None:
    output = edge.result.graph.output_node()
    with output.graph.inserting_before(output):
        last = permuted(edge.result, TO_LAST)
    output.replace_input_with(edge.result, last)
    with recording(last):
        value = last.meta["val"] = value_of(last).contiguous()
    if "val" in edge.call.meta:
        edge.call.meta["val"] = map_arg(output.args[0], value_of)
    for node in (edge.outer, *edge.inputs):
        node.meta = {**node.meta, "val": value}
        node.meta.pop("tensor_meta", None)
    for node in edge.inputs:
        read_instead(node, aten.permute.default, TO_FIRST).meta[MOVES_A_RESULT] = True


def _permutes(node: Node, order: list[int]) -> bool:
    return node.target is aten.permute.default and bool(node.args[1] == order)


def _treats_all_axes_alike(node: Node) -> bool:
    is_an_image = getattr(value_of(node), "ndim", 0) == len(TO_LAST)
    return is_an_image and is_elementwise(node.target) and packet_of(node) not in _BY_CHANNEL


def _as_channels_last(operand: Node) -> Node:
    if _permutes(operand, TO_FIRST):
        return operand.all_input_nodes[0]
    if not any(x.dim() for x in tensors_of(operand)):
        return operand
    while value_of(operand).dim() < len(TO_LAST):
        operand = emit(operand, aten.unsqueeze.default, operand, 0)
    return permuted(operand, TO_LAST)


def keep_channels_last(engine: GraphModule) -> None:
    """Moves pointwise work between the two permutations, until those meet and cancel.

    TensorRT does not do that itself, and would transpose each image twice.
    """
    graph = engine.graph
    for node in list(graph.nodes):
        if not any(_permutes(source, TO_FIRST) for source in node.all_input_nodes):
            continue
        if _permutes(node, TO_LAST):
            node.replace_all_uses_with(node.all_input_nodes[0].all_input_nodes[0])
        elif _treats_all_axes_alike(node):
            with graph.inserting_before(node):
                args, kwargs = map_arg((node.args, node.kwargs), _as_channels_last)
                moved = emit(node, node.target, *args, **kwargs)
                node.replace_all_uses_with(permuted(moved, TO_FIRST))
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not node.is_impure():
            graph.erase_node(node)
        elif _permutes(node, TO_FIRST):  # If this part falls back, its readers need the strides.
            read_instead(node, aten.clone.default, memory_format=torch.contiguous_format)
