"""aten.cumprod"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, bounds, value_of
from trt_patches.network import Tensor, accumulator, highest, iota, take, where
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="It has no converter, which splits the engine.",
    fix="Each round multiplies every element with the one twice as far before it as in the last.",
)


def cumprod(call: Call, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.cast(call.dtype)
    if not x.rank or any(highest(size) == 0 for size in x.shape):
        return x
    x, dim, reach = x.cast(accumulator(call.dtype)), dim % x.rank, 1
    places = iota(call.net, x.shape[dim])
    while reach < highest(x.shape[dim]):
        earlier = take(x, dim, (places - reach).at_least(0))
        x = x * where((places > reach - 1).along(dim, x.rank), earlier, 1)
        reach *= 2
    return x


def _declines(node: Node, settings: Any) -> str | None:
    x = value_of(node)
    is_unbounded = x.dim() and bounds(x.shape[arguments(node)["dim"]])[1] == math.inf
    return "its length has no upper bound" if is_unbounded else None


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.cumprod.default, cumprod, _declines)


def cases() -> list[Case]:
    return [Case("a running product", lambda x: x.sign().cumprod(0), rows(), length(64))]
