"""aten.native_group_norm"""

from __future__ import annotations

import torch

from trt_patches import upstream
from trt_patches.conversion.norms import needs_casts, normalized, statistics
from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, full, highest, product
from trt_patches.network.normalization import normalize_groups
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Using the mean or rstd crashes, the affine step runs in half precision, and "
    "groups of one element fail the build.",
    fix="Computes the statistics and the affine step in float32.",
)


def group_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> tuple[Tensor | None, ...]:
    layout = (x.shape[0], groups, x.shape[1] // groups, product(x.shape[2:]))
    if any(highest(size) == 0 for size in x.shape):
        nothing = full(call.net, layout[:2], 0, torch.float32)
        return x, nothing, nothing
    grouped, mean, rstd = x.reshape(layout), None, None
    if call.uses(1) or call.uses(2):
        both = statistics(grouped.cast(torch.float32), (2, 3), eps)
        mean, rstd = (part.reshape(layout[:2]) for part in both)
    is_single = highest(product(layout[2:])) == 1  # TensorRT cannot build such a layer
    if (
        not is_single
        and _suits_group_kernel(x, groups)
        and not needs_casts(x, [p for p in (weight, bias) if p is not None])
    ):
        scale, shift = (
            (full(call.net, x.shape[1:2], neutral, x.dtype) if part is None else part).along(
                1, x.rank
            )
            for part, neutral in ((weight, 1), (bias, 0))
        )
        return normalize_groups(x, groups, scale, shift, eps), mean, rstd
    per_channel = (1, *layout[1:3], 1)
    weight, bias = (None if part is None else part.reshape(per_channel) for part in (weight, bias))
    if _layer_scales_channels() and not is_single:
        y = normalized(grouped, (2, 3), weight, bias, per_channel, eps)
    else:
        y = grouped.cast(torch.float32)
        y = y - y if is_single else normalized(y, (2, 3), None, None, (1, groups, 1, 1), eps)
        y = y if weight is None else y * weight.cast(y.dtype)
        y = y if bias is None else y + bias.cast(y.dtype)
    return y.cast(x.dtype).reshape(x.shape), mean, rstd


def _suits_group_kernel(x: Tensor, groups: int) -> bool:
    """The group norm kernel is faster than the general layer.

    But it is precompiled, and is wrong in fp16 with dynamic sizes.
    """
    grouped = x.rank > 2 and isinstance(product(x.shape), int) and 1 < groups < highest(x.shape[1])
    return grouped and hasattr(x.net.raw, "add_normalization_v2") and upstream.builds_for_this_gpu()


def _layer_scales_channels() -> bool:
    """Seen on TensorRT-RTX. Standard TensorRT documents only one weight for each group."""
    return upstream.is_rtx()


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.native_group_norm.default, group_norm)


def cases() -> list[Case]:
    return [
        Case(
            "group norm's mean and rstd",
            lambda x: torch.native_group_norm(x, None, None, 2, 4, 3, 2, 1e-05),
            [(torch.randn(2, 4, 3),)],
        )
    ]
