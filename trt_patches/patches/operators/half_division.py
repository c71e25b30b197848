"""aten.div in float16, which TensorRT before 11.2 does by way of a float16 reciprocal"""

from __future__ import annotations

import torch
from torch.export import Dim
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import tensors_of
from trt_patches.network import Tensor
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Before TensorRT 11.2 (TensorRT-RTX 1.6), a float16 division by a tiny divisor "
    "overflows, so that `0 / 1e-6` is NaN.",
    fix="Divides in float32.",
)


def divide(call: Call, x: Tensor, divisor: Tensor) -> Tensor:
    return x.cast(torch.float32) / divisor.cast(torch.float32)


def _of_halves(node: Node) -> bool:
    return [tensor.dtype for tensor in tensors_of(node.args)] == [torch.float16] * 2


def not_needed() -> str | None:
    return "TensorRT 11.2 and later divide right" if upstream.does("exact fp16 division") else None


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.div.Tensor, divide, takes=_of_halves, any_volume=True)


def _positions(mask: torch.Tensor) -> torch.Tensor:
    """As in DETR's position embedding, where a column is all padding."""
    total = mask.cumsum(1, dtype=torch.float16)
    share = total / (total[:, -1:] + 1e-6) * 6
    return (share[..., None] / torch.arange(1, 33, device=mask.device).half()).sin()


def cases() -> list[Case]:
    return [
        Case(
            "zero over a tiny half",
            _positions,
            [(torch.arange(w).expand(2, h, w) < 3,) for h, w in ((13, 17), (7, 5))],
            ({1: Dim("height", min=2, max=64), 2: Dim("width", min=2, max=64)},),
            needs_gpu=True,
        )
    ]
