"""The in-place cache update of 2.14 and later, in which an engine writes to its own input."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx import Node

from trt_patches.patching.edits import Edits

from .names import has, hook

_ALLOWED = "trt_patches_in_place"
_only_if_allowed = False


def eligible(node: Node) -> bool:
    """Whether the upstream converter would do this write in place, and do it right."""
    if not has("will_alias"):
        return False
    cache = node.args[0].meta.get("val") if node.args and isinstance(node.args[0], Node) else None  # type: ignore[union-attr]
    if not isinstance(cache, torch.Tensor) or not all(isinstance(n, int) for n in cache.shape):
        return False
    stepped = node.target is torch.ops.aten.slice_scatter.default and node.args[5:] not in (
        (),
        (1,),
    )
    return not stepped and bool(hook("will_alias")(node, tuple(cache.shape)))


def only_if_allowed(edits: Edits) -> None:
    """Called by the patch that finds the model's writes.

    Until then, any eligible node may be such a write.
    """
    edits.set(sys.modules[__name__], "_only_if_allowed", True)


def allow(node: Node) -> None:
    node.meta[_ALLOWED] = True


def allowed(node: Node) -> bool:
    """Whether the write may be meant to reach the tensor: by our finding, or by upstream's own."""
    cache = node.args[0]
    lifted = isinstance(cache, Node) and "_lifted_buffer" in cache.meta
    return bool(node.meta.get(_ALLOWED)) or ((lifted or not _only_if_allowed) and eligible(node))


def written_inputs(compiled: Any) -> set[str]:
    """Names of the inputs that the engines of a compiled module update in place."""
    tables = (getattr(module, "aliased_io", None) or {} for module in compiled.modules())
    return {name for table in tables for name, _ in table.values()}


def writes_of(graph_module: Any, engine_module: Any) -> dict[int, Node]:
    """For the place of each input that an engine updates, the node that has its new value."""
    written = written_inputs(engine_module)
    return {
        place: write
        for place, node in enumerate(graph_module.graph.find_nodes(op="placeholder"))
        if node.name in written
        for write in node.users
        if write.args[:1] == (node,) and allowed(write)
    }
