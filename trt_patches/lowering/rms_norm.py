"""aten._fused_rms_norm, which rms_norm becomes on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..edits import Edits
from ..upstream.registry import change_decompositions


def rms_norm(
    x: torch.Tensor, shape: Sequence[int], weight: torch.Tensor | None, eps: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = ((wide * wide).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    y = wide * rstd
    return (y if weight is None else y * weight.to(wide.dtype)).to(x.dtype), rstd


def install(edits: Edits) -> None:
    change_decompositions(edits, {torch.ops.aten._fused_rms_norm.default: lambda stock: rms_norm})
