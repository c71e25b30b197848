"""Sizes that depend on the data, which TensorRT-RTX can consume but not produce."""

from __future__ import annotations

import math

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trt_patches import upstream
from trt_patches.fx.nodes import bounds
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import keep_in_pytorch


def _beyond_the_engine(node: Node) -> bool:
    if node.target is torch.ops.aten.nonzero.default or node.meta.get("unbacked_bindings"):
        return True
    return any(_unbounded(n) or _float_from_data(n) for n in (node, *node.all_input_nodes))


def _float_from_data(node: Node) -> bool:
    """Before 2.15 an engine cannot take such a number as an input."""
    value = node.meta.get("val")
    if not isinstance(value, torch.SymFloat) or upstream.at_least("2.15"):
        return False
    return bool(free_unbacked_symbols(value))


def _unbounded(node: Node) -> bool:
    """No profile can be made for such a size: the stock guess for its maximum is 0."""
    value = node.meta.get("val")
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(
        isinstance(size, torch.SymInt)
        and size.node._hint is None
        and bool(free_unbacked_symbols(size))
        and bounds(size)[1] == math.inf
        for size in sizes
    )


def install(edits: Edits) -> None:
    if upstream.is_rtx():
        keep_in_pytorch(edits, _beyond_the_engine)
