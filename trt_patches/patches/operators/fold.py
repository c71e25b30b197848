"""aten.col2im, which `F.fold` becomes"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trt_patches.fx.nodes import is_dynamic
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import decompose_first

PATCH = Patch(
    fault="`fold` becomes a scatter that accumulates, which runs in PyTorch.",
    fix="Adds up shifted copies, one axis at a time.",
)

_MOST_TAPS = 32  # along one axis, each of which takes a few layers


def _overlapped(x: Tensor, size: int, dilation: int, padding: int, stride: int) -> Tensor:
    """Adds up along the last two axes, which are the taps of a window and the windows."""
    length = size + 2 * padding
    spread = F.pad(x.unsqueeze(-1), (0, stride - 1)).flatten(-2) if stride > 1 else x
    spread = spread[..., : (x.shape[-1] - 1) * stride + 1]
    starts = range(0, x.shape[-2] * dilation, dilation)
    first, *others = (
        F.pad(spread[..., tap, :], (start, length - start - spread.shape[-1]))
        for tap, start in enumerate(starts)
    )
    return sum(others, first)[..., padding : length - padding]


def _fold(x: Tensor, size: Sequence[int], kernel: Sequence[int], *options: Sequence[int]) -> Any:
    """The options are the dilation, the padding and the stride."""
    if is_dynamic([*size, *kernel, *x.shape[-2:], *options]) or max(kernel) > _MOST_TAPS:
        return NotImplemented
    if not x.is_floating_point() or any(len(pair) != 2 for pair in (size, kernel, *options)):
        return NotImplemented
    rows, columns = zip(size, *options, strict=True)
    counts = [
        (length + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
        for taps, (length, dilation, padding, stride) in zip(kernel, (rows, columns), strict=True)
    ]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    channels = x.shape[-2] // (kernel[0] * kernel[1])
    windows = wide.reshape(*x.shape[:-2], channels, *kernel, *counts)
    strips = _overlapped(windows.transpose(-3, -2), *columns)
    return _overlapped(strips.movedim(-1, -3), *rows).transpose(-1, -2).to(x.dtype).contiguous()


def install(edits: Edits) -> None:
    decompose_first(edits, {torch.ops.aten.col2im.default: _fold})


def cases() -> list[Case]:
    sample = (torch.randn(2, 18, 16),)
    return [Case("overlapping windows", lambda x: F.fold(x, (8, 8), 3, 1, 1, 2), [sample])]
