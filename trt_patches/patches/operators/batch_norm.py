"""Batch norm in inference, where the scale layer cannot do it"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.network import Tensor
from trt_patches.patching.case import Case, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Batch norm fails with dynamic channels, or with two dynamic axes of fewer than four.",
    fix="Plain arithmetic in float32.",
    symptoms=(
        "Channel dim can't be dynamic for batch norm",
        "reshape dimension with more than one -1 wildcard",
    ),
)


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
    def wide(part: Tensor) -> Tensor:
        return part.cast(torch.float32).along(1, x.rank)

    scale = (wide(running_var) + eps).rsqrt()
    y = (x.cast(torch.float32) - wide(running_mean)) * (
        scale if weight is None else scale * wide(weight)
    )
    return y if bias is None else y + wide(bias), None, None


def _beyond_stock(node: Node) -> bool:
    shape = value_of(node.args[0]).shape
    return is_dynamic(shape[1]) or (len(shape) < 4 and sum(map(is_dynamic, shape)) > 1)


def _statistics_are_read(node: Node, settings: Any) -> str | None:
    read = any(user.args[1:] != (0,) for user in node.users)
    return "what it saves for training differs between devices" if read else None


def install(edits: Edits) -> None:
    target = torch.ops.aten._native_batch_norm_legit_no_training.default
    register(edits, target, batch_norm, _statistics_are_read, takes=_beyond_stock, any_volume=True)


def cases() -> list[Case]:
    sizes = ({0: torch.export.Dim("batch", max=8), 2: torch.export.Dim("length", max=16)},)
    samples = [(x.mT.contiguous(),) for (x,) in grids()]
    return [Case("batch norm, two dynamic axes", torch.nn.BatchNorm1d(4), samples, sizes)]
