"""aten._fused_rms_norm, which rms_norm becomes on a GPU"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, full, highest
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="The fused RMS norm squares in half precision, which overflows through 2.14, and takes "
    "1e-5 for the default epsilon.",
    fix="Uses PyTorch's own float32 formula.",
)


def rms_norm(
    call: Call, x: Tensor, shape: Sequence[Size], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    x, dims = x.cast(torch.float32), range(x.rank - len(shape), x.rank)
    if any(highest(size) == 0 for size in x.shape):
        return x, full(call.net, x.shape[: dims[0]] + (1,) * len(dims), 0, x.dtype)
    rstd = ((x * x).mean(*dims) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    y = x * rstd
    return y if weight is None else y * weight.cast(y.dtype), rstd


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten._fused_rms_norm.default, rms_norm, any_volume=True)
    edits.intercept(upstream.hook("rewrite_rms_norm"), lambda inner, graph, *_: graph)


def cases() -> list[Case]:
    return [
        Case(
            "RMS norm in fp16",
            lambda x: F.rms_norm(x, [64]),
            [((torch.randn(2, 64) * scale).half(),) for scale in (3000, 0.002)],
        )
    ]
