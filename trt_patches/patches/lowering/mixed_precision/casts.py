"""Puts casts around the nodes that run in half precision."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import packet_of, value_of
from trt_patches.upstream.pytorch import tree_map_only

from .rules import float_inputs

aten = torch.ops.aten


def insert_casts(gm: GraphModule, half: set[Node], dtype: torch.dtype) -> None:
    graph = gm.graph
    casts: dict[tuple[Node, torch.dtype], Node] = {}

    def emit(op: Any, source: Node, to: torch.dtype, *args: Any, **kwargs: Any) -> Node:
        node = graph.call_function(op, (source, *args), kwargs)
        node.meta["val"] = value_of(source).to(to)
        return node

    def cast(source: Node, to: torch.dtype) -> Node:
        if (source, to) not in casts:
            casts[source, to] = emit(aten._to_copy.default, source, to, dtype=to)
        return casts[source, to]

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node in half:
                sources = {source: source for source in float_inputs(node) if source not in half}
                mask = _attention_mask(node)
                if mask in sources:  # float32's lowest would become -inf, and a full row of it NaN
                    floor = torch.finfo(dtype).min / 2
                    sources[mask] = emit(aten.clamp.default, mask, torch.float32, floor)
                changed = {old: cast(new, dtype) for old, new in sources.items()}
                node.meta["val"] = _retyped(node, dtype)
                node.meta.pop("tensor_meta", None)
            elif isinstance(value_of(node), torch.SymInt):
                continue
            else:
                sources = {
                    s: s for s in node.all_input_nodes if s in half and torch.is_tensor(value_of(s))
                }
                changed = {source: cast(source, torch.float32) for source in sources}
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda n: changed.get(n, n))  # noqa: B023


def _attention_mask(node: Node) -> Any:
    if packet_of(node) not in ATTENTION:
        return None
    return node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")


def _retyped(node: Node, dtype: torch.dtype) -> Any:
    value = value_of(node)
    if packet_of(node) in ATTENTION and isinstance(value, (tuple, list)):
        return (value[0].to(dtype), *value[1:])
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), value)
