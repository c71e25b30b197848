"""Plain int8 tensors, which TensorRT takes for quantized ones that lack their scale."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import packet_of, tensors_of
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch

PATCH = Patch(
    fault="Padding an int8 tensor fails the build, and so does indexing, joining or selecting from "
    "an int8 constant, such as a table of embeddings. Before TensorRT 11.2 (TensorRT-RTX 1.6), "
    "every operator on int8 does.",
    fix="Runs those nodes in PyTorch, unless a quantizer makes or reads their values.",
    symptoms=("cannot be quantized by", "is only allowed before DQ or PLUGIN_V2"),
)

_MOVING_CONSTANTS = packets("embedding index index_select cat where")


def _is_int8(node: Node) -> bool:
    return any(tensor.dtype == torch.int8 for tensor in tensors_of(node))


def _is_quantized(values: list[Node]) -> bool:
    """Whether a path of int8 tensors joins them to a quantizer or a dequantizer."""
    seen, pending = set(values), list(values)
    while pending:
        node = pending.pop()
        if node.op == "call_function" and "quantize" in str(node.target):
            return True
        if _is_int8(node):
            found = {*filter(_is_int8, node.all_input_nodes), *node.users} - seen
            seen |= found
            pending += found
    return False


def _declines(node: Node, settings: Any) -> str | None:
    values = list(filter(_is_int8, (node, *node.all_input_nodes)))
    if not values or not str(node.target).startswith(("aten.", "prims.")):
        return None
    packet = packet_of(node)
    has_a_constant = packet is torch.ops.aten.constant_pad_nd or (
        packet in _MOVING_CONSTANTS and any(value.op == "get_attr" for value in values)
    )
    fails = has_a_constant or not upstream.does("int8 as plain integers")
    return "TensorRT takes its int8 for quantized" if fails and not _is_quantized(values) else None


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _declines)


def _padded(x: torch.Tensor) -> torch.Tensor:
    return torch.constant_pad_nd(x, (1, 1)).float() * 2


def cases() -> list[Case]:
    sample = (torch.arange(-4, 4, dtype=torch.int8),)
    return [Case("padding of int8", _padded, [sample], may_fall_back=True)]
