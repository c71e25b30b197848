"""Gives the results of upstream converters PyTorch's type and rank."""

from __future__ import annotations

from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.operands import engine_dtype, is_type_recorded
from trt_patches.conversion.register import current_net
from trt_patches.network import wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream import interpreter
from trt_patches.upstream.registry import converts_by_stock

PATCH = Patch(
    fault="Inside an engine, indices and counts are int32, a scalar has one axis and "
    "half-precision results stay float32, so that later operators overflow, fail or broadcast "
    "wrongly.",
    fix="Casts and reshapes each such result to what PyTorch recorded.",
)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    result, recorded = convert(args), node.meta.get("val")
    if isinstance(result, (tuple, list)) and isinstance(recorded, (tuple, list)):
        pairs = enumerate(zip(result, recorded, strict=False))
        return tuple(_conformed(node, f"result{i}", *pair) for i, pair in pairs)
    return _conformed(node, "result", result, recorded)


def _conformed(node: Node, role: str, raw: Any, recorded: Any) -> Any:
    if not isinstance(raw, trt.ITensor) or not isinstance(recorded, torch.Tensor):
        return raw
    tensor, dtype = wrap(current_net(role), raw), engine_dtype(recorded.dtype)
    mistyped = is_type_recorded(interpreter.current(), raw, recorded) and tensor.dtype != dtype
    has_an_axis = recorded.dim() == 0 and tensor.may_be_single and not recorded.is_complex()
    if not (mistyped or has_an_axis) or not converts_by_stock(node):
        return raw
    compilation.note(__name__)
    tensor = tensor.cast(dtype) if mistyped else tensor
    return (tensor.reshape(()) if has_an_axis else tensor).raw


def install(edits: Edits) -> None:
    upstream.hook("registry")
    adapt(edits, lambda node: True, _adapt)


def cases() -> list[Case]:
    sample = (torch.randperm(24).view(6, 4),)
    return [Case("indices of topk, scaled up", lambda x: x.topk(2).indices * 2**30, [sample])]
