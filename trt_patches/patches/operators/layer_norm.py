"""aten.native_layer_norm"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trt_patches.conversion.norms import normalized, statistics
from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, highest
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Using the mean or rstd crashes, and float32 weights of an fp16 input are rounded.",
    fix="Uses the normalization layer with float32 arithmetic, and computes the mean and rstd.",
    symptoms=("Cannot convert None to TRT constant",),
)


def layer_norm(
    call: Call,
    x: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor | None, ...]:
    dims = range(x.rank - len(normalized_shape), x.rank)
    mean = rstd = None
    if call.uses(1) or call.uses(2):
        mean, rstd = statistics(x.cast(torch.float32), dims, eps)
    if any(highest(size) == 0 for size in x.shape):
        return x, mean, rstd
    return normalized(x, dims, weight, bias, x.shape[dims[0] :], eps), mean, rstd


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.native_layer_norm.default, layer_norm, any_volume=True)


def cases() -> list[Case]:
    return [
        Case(
            "layer norm's mean and rstd",
            lambda x: torch.native_layer_norm(x, [4], None, None, 1e-05),
            rows()[:1],
        )
    ]
