"""Adding nodes to a graph, with the records that later passes and converters read."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from trt_patches.upstream.pytorch import enable_python_dispatcher

from .nodes import tensors_of, value_of


def emit(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """At the graph's insertion point. The new node comes from the same line of code as `like`."""
    node = like.graph.call_function(op, args, kwargs)
    mode: Any = tensors_of(like)[0].fake_mode  # type: ignore[attr-defined]
    with mode, enable_python_dispatcher():
        node.meta = {**like.meta, "val": op(*value_of(args), **value_of(kwargs))}
    for stale in ("tensor_meta", "unbacked_bindings"):
        node.meta.pop(stale, None)
    return node
