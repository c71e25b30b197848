"""aten.native_group_norm"""

from __future__ import annotations

import torch

from ..edits import Edits
from ..network import Size, Tensor, highest, product
from .layer_norm import statistics
from .register import Call, register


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
) -> tuple[Tensor, Tensor, Tensor]:
    layout = (x.shape[0], groups, x.shape[1] // groups, product(x.shape[2:]))
    if any(highest(size) == 0 for size in x.shape):
        nothing = call.net.full(layout[:2], 0, torch.float32)
        return x, nothing, nothing
    grouped = x.reshape(layout).cast(torch.float32)
    mean, rstd = statistics(grouped, (2, 3), eps)
    y = (grouped - mean) * rstd
    if weight is not None:
        y = y * weight.reshape((*layout[1:3], 1)).cast(torch.float32)
    if bias is not None:
        y = y + bias.reshape((*layout[1:3], 1)).cast(torch.float32)
    return y.cast(x.dtype).reshape(x.shape), mean.reshape(layout[:2]), rstd.reshape(layout[:2])


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.native_group_norm.default, group_norm)
