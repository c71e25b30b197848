"""Keeps a tensor's strides through decomposition where they decide what a write reaches.

`reshape` and `contiguous` give a view or a copy according to the strides, and decompositions such
as that of `zeros_like` do not preserve them.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches.fx.emit import emit
from trt_patches.fx.nodes import nodes_of, packet_of, tensors_of
from trt_patches.upstream.pytorch import hint_of, schema_of, share_storage, was_written

aten = torch.ops.aten
_VIEW_OR_COPY = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "view", "view_as"}


def keep_layouts(gm: GraphModule) -> bool:
    """Takes an exported graph or one of Dynamo's, and returns whether it changed."""
    changed = False
    for part in gm.modules():
        if isinstance(part, GraphModule) and (bases := _bases_at_risk(part)):
            for base in bases:
                _pin(base)
            part.recompile()
            changed = True
    return changed


def _value(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _is_view_or_copy(node: Node) -> bool:
    name = getattr(packet_of(node), "__name__", node.target)
    is_so = name in _VIEW_OR_COPY or (name == "to" and "memory_format" in node.kwargs)
    return is_so and node.op in ("call_function", "call_method")


def _may_write(node: Node) -> bool:
    """Dynamo's nodes have no schema. There a write returns its operand, or nothing that is read."""
    if schema := schema_of(node.target):
        return bool(schema.is_mutable)
    if node.op == "output" or _is_view_or_copy(node):
        return False
    operands = tensors_of([source.meta.get("example_value") for source in node.all_input_nodes])
    return any(was_written(x) and (x is _value(node) or not node.users) for x in operands)


def _may_alias(node: Node, source: Node) -> bool:
    """A program that was loaded has example values that share no memory."""
    schema = schema_of((source if node.target is operator.getitem else node).target)
    if _is_view_or_copy(node) or (schema and any(r.alias_info for r in schema.returns)):
        return True
    pairs = ((a, b) for a in tensors_of(_value(node)) for b in tensors_of(_value(source)))
    return any(_is_strided(a) and _is_strided(b) and share_storage(a, b) for a, b in pairs)


def _bases_at_risk(gm: GraphModule) -> list[Node]:
    """The computed tensors of which a view or a copy is taken, and either is written afterwards."""
    bases: dict[Node, Node] = {}
    reshaped: set[Node] = set()
    written: set[Node] = set()
    for node in gm.graph.nodes:
        sources = [out] if isinstance(out := node.kwargs.get("out"), Node) else node.all_input_nodes
        is_alias = sources and _may_alias(node, sources[0])
        bases[node] = bases[sources[0]] if is_alias else node
        held = (getattr(gm, str(n.target), None) for n in sources if n.op == "get_attr")
        inside = [n for block in held if isinstance(block, GraphModule) for n in nodes_of(block)]
        reached = {bases[n] for n in (sources if inside or not is_alias else [node])}
        if any(map(_is_view_or_copy, inside or [node])):
            reshaped |= reached
        if any(map(_may_write, inside or [node])):
            written |= reached & reshaped
    computed = (n for n in bases if n in written and n.op not in ("placeholder", "get_attr"))
    return [node for node in computed if _is_strided(_value(node))]


def _pin(base: Node) -> None:
    """Where the strides have survived, `contiguous` does nothing."""
    strides = [n if isinstance(n, int) else hint_of(n) for n in _value(base).stride()]
    order = sorted(range(len(strides)), key=lambda axis: -(strides[axis] or 0))
    steps: list[tuple[Any, ...]] = [(aten.contiguous.default,)]
    if None in strides:
        return
    if order != sorted(order):
        back = [order.index(axis) for axis in sorted(order)]
        steps = [(aten.permute.default, order), *steps, (aten.permute.default, back)]
    readers, pinned = list(base.users), base
    with base.graph.inserting_before(base.next):
        for op, *args in steps:
            if "val" in base.meta:
                pinned = emit(base, op, pinned, *args)
            else:
                pinned = base.graph.call_function(op, (pinned, *args))
    for reader in readers:
        reader.replace_input_with(base, pinned)
    base.name, pinned.name = pinned.name, base.name  # a program's signature names its outputs
