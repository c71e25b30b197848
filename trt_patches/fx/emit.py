"""Adding nodes to a graph, with the records that later passes and converters read."""

from __future__ import annotations

import operator
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import Node

from trt_patches.upstream.pytorch import enable_python_dispatcher

from .nodes import is_dynamic, tensors_of, value_of


def emit(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """At the graph's insertion point. The new node comes from the same line of code as `like`."""
    node = like.graph.call_function(op, args, kwargs)
    mode: Any = tensors_of(like)[0].fake_mode  # type: ignore[attr-defined]
    # What PyTorch would assume of a size only lays the record out, and must not narrow a range.
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, enable_python_dispatcher(), unguarded:
        node.meta = {**like.meta, "val": op(*value_of(args), **value_of(kwargs))}
    for stale in ("tensor_meta", "unbacked_bindings"):
        node.meta.pop(stale, None)
    return node


def erase_unread(node: Node) -> None:
    """A node that has been replaced, with the nodes that picked its results."""
    for user in list(node.users):
        node.graph.erase_node(user)
    node.graph.erase_node(node)


def sizes_of(node: Node) -> list[Any]:
    """Numbers, and a new node for each size that is dynamic."""
    return [
        emit(node, torch.ops.aten.sym_size.int, node, axis) if is_dynamic(size) else int(size)
        for axis, size in enumerate(value_of(node).shape)
    ]


def cast(x: Node, dtype: torch.dtype) -> Node:
    is_so = value_of(x).dtype == dtype
    return x if is_so else emit(x, torch.ops.aten._to_copy.default, x, dtype=dtype)


def number(like: Node, value: float) -> Node:
    dtype, device = value_of(like).dtype, value_of(like).device
    return emit(like, torch.ops.aten.scalar_tensor.default, value, dtype=dtype, device=device)


def reshaped(node: Node, *sizes: Any) -> Node:
    return emit(node, torch.ops.aten._reshape_copy.default, node, list(sizes))


def regrouped(x: Node, heads: int) -> Node:
    """[batch, any heads, rows, width] with that many heads, and rows to make up for it."""
    batch, before, rows, width = sizes_of(x)
    if heads == before:
        return x
    op, factor = (
        (operator.mul, before // heads) if heads < before else (operator.floordiv, heads // before)
    )
    rows = op(rows, factor) if isinstance(rows, int) else emit(x, op, rows, factor)
    return reshaped(x, batch, heads, rows, width)
