"""aten.roll"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, is_dynamic, known_equal, value_of
from trt_patches.network import Size, Tensor, highest, iota, maximum, take
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="`roll` is silently wrong if a negative shift exceeds the length, or if one axis is "
    "named from both ends. It fails for an empty tensor, and for a shift computed from a size.",
    fix="Gathers those rolls from positions taken modulo the length.",
    symptoms=("roll_calc_gather",),
)


def roll(call: Call, x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Tensor:
    if any(highest(size) == 0 for size in x.shape):
        return x
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.shape[axis := dim % rolled.rank]
        period = maximum(size, 1)
        steps = shift - shift // period * period
        places = iota(call.net, size) - steps
        rolled = take(rolled, axis, places + (places < 0).cast(places.dtype) * size)
    return rolled.reshape(x.shape)


def _beyond_stock(node: Node) -> bool:
    given, shape = arguments(node), value_of(node).shape
    if len(node.all_input_nodes) > 1 or any(known_equal(size, 0) for size in shape):
        return True
    if is_dynamic(shape):
        return False
    sizes, totals = shape if given["dims"] else [math.prod(shape)], Counter[int]()
    for shift, dim in zip(given["shifts"], given["dims"] or [0], strict=True):
        totals[dim] += shift
    has_aliases = len({dim % len(sizes) for dim in totals}) < len(totals)
    return has_aliases or any(-total > sizes[dim] for dim, total in totals.items())


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.roll.default, roll, takes=_beyond_stock)


def cases() -> list[Case]:
    return [
        Case("roll by more than the length", lambda x: x.roll(-7, 1), rows()[:1]),
        Case("roll by half a size", lambda x: x.roll(-(x.shape[0] // 2), 0), rows(), length()),
    ]
