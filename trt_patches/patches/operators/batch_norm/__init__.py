"""Batch norm where the scale layer cannot do it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.norms import statistics
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.network import HALVES, Tensor
from trt_patches.patching.case import Case, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import rewrite, route

from . import folding

PATCH = Patch(
    fault="Batch norm fails with dynamic channels, or with two dynamic axes in an input of fewer "
    "than four. In fp16 or bf16 its scale and shift are rounded, for three times eager's error. "
    "Through 2.14, a batch norm without running statistics does not normalize at all.",
    fix="Uses elementwise arithmetic in float32. In half precision, folds the batch norm into the "
    "weights of the preceding convolution.",
    symptoms=(
        "Channel dim can't be dynamic for batch norm",
        "reshape dimension with more than one -1 wildcard",
    ),
)


def _wide(part: Tensor, x: Tensor) -> Tensor:
    return part.cast(torch.float32).along(1, x.rank)


def _normalized(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor
) -> tuple[Tensor | None, ...]:
    y = (x.cast(torch.float32) - mean) * (scale if weight is None else scale * _wide(weight, x))
    return y if bias is None else y + _wide(bias, x), None, None


def batch_norm(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor | None, ...]:
    scale = (_wide(running_var, x) + eps).rsqrt()
    return _normalized(x, weight, bias, _wide(running_mean, x), scale)


def by_the_batch(
    call: Call,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor | None, ...]:
    axes = [0, *range(2, x.rank)]
    return _normalized(x, weight, bias, *statistics(x.cast(torch.float32), axes, eps))


def _beyond_stock(node: Node) -> bool:
    shape, dtype = value_of(node.args[0]).shape, value_of(node.args[0]).dtype
    if dtype in HALVES:
        return True
    return is_dynamic(shape[1]) or (len(shape) < 4 and sum(map(is_dynamic, shape)) > 1)


def _statistics_are_read(node: Node, settings: Any) -> str | None:
    read = any(user.args[1:] != (0,) for user in node.users)
    return "what it saves for training differs between devices" if read else None


def install(edits: Edits) -> None:
    rewrite(edits, route.SPEED_UP, folding.RULE)
    target = torch.ops.aten._native_batch_norm_legit_no_training.default
    register(edits, target, batch_norm, _statistics_are_read, takes=_beyond_stock, any_volume=True)
    target = torch.ops.aten._native_batch_norm_legit.no_stats
    register(edits, target, by_the_batch, _statistics_are_read)


def cases() -> list[Case]:
    sizes = ({0: torch.export.Dim("batch", max=8), 2: torch.export.Dim("length", max=16)},)
    samples = [(x.mT.contiguous(),) for (x,) in grids()]
    untracked = torch.nn.BatchNorm1d(4, track_running_stats=False)
    return [
        Case("batch norm, two dynamic axes", torch.nn.BatchNorm1d(4), samples, sizes),
        Case("batch norm without running statistics", untracked, [(samples[0][0] + 3,)]),
    ]
