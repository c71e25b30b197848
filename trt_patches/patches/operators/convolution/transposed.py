"""Transposed convolutions in the forms that TensorRT's layers get right."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_patches import upstream
from trt_patches.fx.nodes import is_dynamic

aten = torch.ops.aten


def decomposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
) -> Any:
    rank = x.dim() - 2
    if not transposed:
        return NotImplemented
    stride, padding, dilation, extra = (
        list(option) * (rank // len(option)) for option in (stride, padding, dilation, extra)
    )
    if any(more > cut for more, cut in zip(extra, padding, strict=True)):
        # The layer can only cut its output, so output padding must not exceed the padding.
        y = aten.convolution(
            x, weight, None, stride, [0] * rank, dilation, True, [0] * rank, groups
        )
        y = F.pad(y, [n for more in reversed(extra) for n in (0, more)])
        y = y[(..., *(slice(cut, -cut or None) for cut in padding))]
        return y if bias is None else y + bias.view(-1, *[1] * rank)
    if not upstream.is_rtx() or any(extra) or is_dynamic([*weight.shape, *stride, *padding]):
        return NotImplemented
    # TensorRT-RTX's kernels crash on some transposed convolutions that do not upsample. Those equal
    # regular convolutions.
    lengths = zip(x.shape[2:], stride, strict=True)
    steps = [1 if not is_dynamic(length) and length == 1 else step for length, step in lengths]
    reaches = zip(weight.shape[2:], dilation, padding, strict=True)
    margins = [(size - 1) * gap - cut for size, gap, cut in reaches]
    if max(steps) == 1 and min(margins) >= 0:
        mirrored = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        mirrored = mirrored.flip(list(range(2, 2 + rank))).contiguous()
        return aten.convolution(x, mirrored, bias, steps, margins, dilation, False, extra, groups)
    if steps != stride:
        return aten.convolution(x, weight, bias, steps, padding, dilation, True, extra, groups)
    return NotImplemented
