"""Keeps nodes whose tensors no engine can hold out of the engines."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.families import BIASED_PRODUCTS, MATRIX_PRODUCTS, VECTOR_PRODUCTS
from trt_patches.fx.nodes import packet_of, tensors_of
from trt_patches.network import MAX_RANK
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch

PATCH = Patch(
    fault="A float64 or int16 tensor anywhere in a model, even inside a decomposition, stops the "
    "compile, as does a matrix product of integers. Through 2.14, so do more than 8 axes and, in "
    "the C++ runtime, uint8.",
    fix="Runs those nodes in PyTorch.",
    symptoms=(
        "TensorRT does not support float64 (double) precision",
        "Expect torch.float32, got torch.float64",
        "Provided an unsupported data type as a data type for translation",
    ),
    reports=("https://github.com/pytorch/TensorRT/issues/4608",),
)

_NEVER_HELD = {torch.int16, torch.uint16, torch.uint32, torch.uint64}
_PRODUCTS = MATRIX_PRODUCTS | VECTOR_PRODUCTS | BIASED_PRODUCTS
_WHOLE = torch.int32, torch.int64
_NOT_FOR_INT8 = torch.ops.aten._to_copy.default, torch.ops.aten.permute.default


def _beyond_limits(node: Node, settings: Any) -> str | None:
    """Quantized types, and those that only plugins know, are left to the converters."""
    for tensor in tensors_of((node, node.args, node.kwargs)):
        if tensor.dtype == torch.float64 and not getattr(settings, "truncate_double", True):
            return "an engine holds float64 only as float32, under truncate_double"
        if tensor.dtype in _NEVER_HELD:
            return f"an engine cannot hold {tensor.dtype}"
        if tensor.dtype == torch.uint8 and not upstream.binds_uint8(settings):
            return "this release's C++ runtime does not know uint8"
        if tensor.dim() > MAX_RANK:
            return f"an engine cannot hold more than {MAX_RANK} axes"
    if packet_of(node) in _PRODUCTS and any(x.dtype in _WHOLE for x in tensors_of(node.args)):
        return "an engine cannot multiply matrices of integers"
    makes_int8 = node.target in _NOT_FOR_INT8 and any(
        x.dtype == torch.int8 for x in tensors_of(node)
    )
    if makes_int8 and not upstream.does("int8 as plain integers"):
        return "this TensorRT holds int8 only as quantized values"
    return None


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _beyond_limits)


def cases() -> list[Case]:
    return [
        Case(
            "float64 on the way",
            lambda x: ((x * 2).double() + 1e-9).sin().float() + 1,
            rows()[:1],
            may_fall_back=True,
        )
    ]
