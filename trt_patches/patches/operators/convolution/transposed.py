"""Transposed convolutions in the forms that TensorRT's layers get right."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_patches import upstream
from trt_patches.fx.nodes import is_dynamic
from trt_patches.network import MAX_RANK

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
    if not upstream.is_rtx() or is_dynamic([*weight.shape, *stride, *padding, *extra]):
        return NotImplemented
    has_volumes = upstream.does("strided transposed volumes") and x.dtype != torch.bfloat16
    is_prone = groups > 1 or (rank == 3 and not has_volumes)
    if is_prone and max(stride) > 1 and max(dilation) == 1 and x.dim() + rank <= MAX_RANK:
        y = _by_phases(x, weight, stride, groups)
        for axis, (step, cut, more) in enumerate(zip(stride, padding, extra, strict=True), 2):
            length = (x.shape[axis] - 1) * step + weight.shape[axis] - 2 * cut + more
            y = y.narrow(axis, cut, length)
        return y if bias is None else y + bias.view(-1, *[1] * rank)
    if any(extra):
        return NotImplemented
    # TensorRT-RTX's kernels crash on some transposed convolutions that do not upsample. Those equal
    # regular convolutions.
    lengths = zip(x.shape[2:], stride, strict=True)
    steps = [1 if not is_dynamic(length) and length == 1 else step for length, step in lengths]
    reaches = zip(weight.shape[2:], dilation, padding, strict=True)
    margins = [(size - 1) * gap - cut for size, gap, cut in reaches]
    if max(steps) == 1 and min(margins) >= 0:
        mirrored = _mirrored(weight, groups)
        return aten.convolution(x, mirrored, bias, steps, margins, dilation, False, extra, groups)
    if steps != stride:
        return aten.convolution(x, weight, bias, steps, padding, dilation, True, extra, groups)
    return NotImplemented


def _mirrored(weight: Tensor, groups: int) -> Tensor:
    """The weights of the regular convolution that equals a transposed one with a stride of 1."""
    swapped: Tensor = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.flip(list(range(2, weight.dim()))).contiguous()


def _by_phases(x: Tensor, weight: Tensor, stride: list[int], groups: int) -> Tensor:
    """The uncut result, for where TensorRT-RTX's kernels leave parts of it unwritten or fail.

    The outputs at one offset within the stride come from every stride-th weight, as a regular
    convolution. All offsets are channels of one such convolution, and are then interleaved.
    """
    rank = len(stride)
    taps = [-(-size // step) for size, step in zip(weight.shape[2:], stride, strict=True)]
    spare = [-size % step for size, step in zip(weight.shape[2:], stride, strict=True)]
    weight = F.pad(weight, [n for more in reversed(spare) for n in (0, more)])
    weight = weight.reshape(*weight.shape[:2], *chain(*zip(taps, stride, strict=True)))
    weight = weight.permute(0, 1, *range(3, 2 + 2 * rank, 2), *range(2, 2 + 2 * rank, 2))
    ones, margins = [1] * rank, [n - 1 for n in taps]
    mirrored = _mirrored(weight.flatten(1, 1 + rank), groups)
    y: Tensor = aten.convolution(x, mirrored, None, ones, margins, ones, False, [0] * rank, groups)
    lengths = y.shape[2:]
    y = y.unflatten(1, (-1, *stride))
    y = y.permute(0, 1, *chain(*((2 + rank + axis, 2 + axis) for axis in range(rank))))
    return y.reshape(*y.shape[:2], *(n * step for n, step in zip(lengths, stride, strict=True)))
