"""aten.cumprod"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.limits import cannot_scan
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, bounds, value_of
from trt_patches.network import Tensor, accumulator, constant, highest, iota, take, where
from trt_patches.network.scan import scan
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="`cumprod` has no converter, which splits the engine.",
    fix="Up to a length of 128, converts it to a parallel scan that doubles its reach in each "
    "round.",
)

# TensorRT fuses the rounds into one kernel, whose work for each element grows with the length.
_LONGEST = 128


def cumprod(call: Call, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.cast(call.dtype)
    if not x.rank or any(highest(size) == 0 for size in x.shape):
        return x
    x, dim = x.cast(accumulator(call.dtype)), dim % x.rank
    if not x.dtype.is_floating_point:
        return _multiplied(x, dim)
    # The product of a sub-range can overflow even if no prefix product does. So each prefix product
    # is scaled to about 1 by a power of two, which is exact.
    logs = x.unary("ABS").unary("LOG") * math.log2(math.e)
    logs = where(logs.unary("ABS") < math.inf, logs, 0)
    exponents = scan(logs, dim).cast(torch.int32)
    scaled = _times_power_of_two(x, _earlier(exponents, dim, 1, 0) - exponents)
    return _times_power_of_two(_multiplied(scaled, dim), exponents)


def _multiplied(x: Tensor, dim: int) -> Tensor:
    for power in range(int(highest(x.shape[dim]) - 1).bit_length()):
        x = x * _earlier(x, dim, 2**power, 1)
    return x


def _earlier(x: Tensor, dim: int, reach: int, otherwise: int) -> Tensor:
    places = iota(x.net, x.shape[dim])
    earlier = take(x, dim, (places - reach).at_least(0))
    return where((places > reach - 1).along(dim, x.rank), earlier, otherwise)


def _times_power_of_two(x: Tensor, exponents: Tensor) -> Tensor:
    """In two steps, since the power itself may be beyond float32."""
    powers = constant(x.net, torch.tensor([2.0**n for n in range(-126, 127)], device="cpu"))
    exponents = exponents.at_least(-252).at_most(252) + 252
    half = exponents // 2
    return x * take(powers, 0, half) * take(powers, 0, exponents - half)


def _declines(node: Node, settings: Any) -> str | None:
    x = value_of(node)
    if x.dim() and bounds(x.shape[arguments(node)["dim"]])[1] > _LONGEST:
        return f"its length can be over {_LONGEST}, where PyTorch's kernel does far less work"
    return cannot_scan(node, settings) if x.is_floating_point() else None


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.cumprod.default, cumprod, _declines)


def cases() -> list[Case]:
    return [Case("a running product", lambda x: x.sign().cumprod(0), rows(), length(64))]
