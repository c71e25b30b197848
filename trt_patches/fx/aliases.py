"""Which tensors of a graph may share memory, before its writes have been taken out."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from trt_patches.upstream.pytorch import schema_of, share_storage, was_written

from .nodes import nodes_of, packet_of, tensors_of

_VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "view", "view_as"}


class Written(NamedTuple):
    """Each of these nodes stands for its tensor and for all that may be views of it."""

    ever: list[Node]
    after_a_reshape: list[Node]  # a view or a copy is taken, and either is written afterwards


def written_bases(gm: GraphModule) -> Written:
    """Takes an exported graph or one of Dynamo's."""
    bases: dict[Node, Node] = {}
    reshaped: set[Node] = set()
    ever: set[Node] = set()
    later: set[Node] = set()
    for node in gm.graph.nodes:
        sources = [out] if isinstance(out := node.kwargs.get("out"), Node) else node.all_input_nodes
        is_alias = sources and _may_alias(node, sources[0])
        bases[node] = bases[sources[0]] if is_alias else node
        held = (getattr(gm, str(n.target), None) for n in sources if n.op == "get_attr")
        inside = [n for block in held if isinstance(block, GraphModule) for n in nodes_of(block)]
        reached = {bases[n] for n in (sources if inside or not is_alias else [node])}
        if any(map(is_view_or_copy, inside or [node])):
            reshaped |= {*reached, bases[node]}
        if any(map(_may_write, inside or [node])):
            ever |= reached
            later |= reached & reshaped
    return Written(*([node for node in bases if node in some] for some in (ever, later)))


def example_of(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def is_view_or_copy(node: Node) -> bool:
    """Whether the strides of its operand decide which it gives."""
    name = getattr(packet_of(node), "__name__", node.target)
    is_so = name in _VIEW_OR_COPY or (name == "to" and "memory_format" in node.kwargs)
    return is_so and node.op in ("call_function", "call_method")


def _may_write(node: Node) -> bool:
    """Dynamo's nodes have no schema. There a write returns its operand, or nothing that is read."""
    if schema := schema_of(node.target):
        return bool(schema.is_mutable)
    if node.op == "output" or is_view_or_copy(node):
        return False
    operands = tensors_of([source.meta.get("example_value") for source in node.all_input_nodes])
    return any(was_written(x) and (x is example_of(node) or not node.users) for x in operands)


def _may_alias(node: Node, source: Node) -> bool:
    """A program that was loaded has example values that share no memory."""
    schema = schema_of((source if node.target is operator.getitem else node).target)
    if is_view_or_copy(node) or (schema and any(r.alias_info for r in schema.returns)):
        return True
    pairs = ((a, b) for a in tensors_of(example_of(node)) for b in tensors_of(example_of(source)))
    return any(is_strided(a) and is_strided(b) and share_storage(a, b) for a, b in pairs)
