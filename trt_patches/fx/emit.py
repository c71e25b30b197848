"""Adding single nodes to a graph, with the metadata that later passes and converters read."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.fx import Graph, Node

from trt_patches.upstream.pytorch import enable_python_dispatcher

from .marks import CHECKS, VIEW_IN_ATEN
from .nodes import tensors_of, value_of


@contextmanager
def recording(like: Node) -> Iterator[Any]:
    """A context in which operators make example values, in the fake mode of that node."""
    mode: Any = tensors_of(like)[0].fake_mode  # type: ignore[attr-defined]
    # What PyTorch assumes of a size here only picks a layout, and must not narrow a range.
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else nullcontext()
    with mode, enable_python_dispatcher(), unguarded:
        yield mode


def like_record(like: Node, value: Any) -> dict[str, Any]:
    """The `meta` of a new node that comes from the same line of code as `like`."""
    kept = like.meta.keys() - {"tensor_meta", "unbacked_bindings"}
    return {key: like.meta[key] for key in kept} | {"val": value}


def emit(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a call at the graph's insertion point."""
    node = like.graph.call_function(op, args, kwargs)
    with recording(like):
        node.meta = like_record(like, op(*value_of(args), **value_of(kwargs)))
    return node


def cast(x: Node, dtype: torch.dtype) -> Node:
    is_so = value_of(x).dtype == dtype
    return x if is_so else emit(x, torch.ops.aten._to_copy.default, x, dtype=dtype)


def keep_check(node: Node, on_the_host: bool = False) -> None:
    """Marks a check, and for one on the host also its steps since its tensors were moved there."""
    node.meta[CHECKS] = True
    if on_the_host and not (
        node.target is torch.ops.aten._to_copy.default and "device" in node.kwargs
    ):
        for source in filter(tensors_of, node.all_input_nodes):
            keep_check(source, on_the_host)


def spell_views_in_aten(graph: Graph) -> None:
    """Rewrites views as ATen operators, for an exporter that takes the graph without tracing it."""
    for node in graph.nodes:
        if name := node.meta.pop(VIEW_IN_ATEN, None):
            if node.target is operator.getitem:
                *before, part = node.args[1]
                node.args = (node.args[0], len(before), part.start, part.stop, part.step)
            with graph.inserting_before(node):
                spelt = graph.call_function(operator.attrgetter(name)(torch.ops.aten), node.args)
            node.replace_all_uses_with(spelt, propagate_meta=True)
            graph.erase_node(node)
