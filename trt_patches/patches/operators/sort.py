"""aten.sort and aten.topk"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.limits import unrankable
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, bounds, tensors_of
from trt_patches.network import Size, Tensor, concat, full, take_along, where
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import hint_of

PATCH = Patch(
    fault="`sort` and `topk` do not order NaN, and misorder the numbers around it. Through 2.14, a "
    "vector crashes or runs in PyTorch. Through 2.13, sorting a scalar or along the default axis "
    "crashes. A dynamic number of results runs in PyTorch.",
    fix="Sorts NaN above infinity, sorts a vector as a matrix of one row, and cuts a dynamic "
    "number of results from the most that its range allows.",
)

_MOST = 3840  # results of the top-k layer
_MOST_WASTE = 16  # a dynamic count always takes the time of its largest value


def _keys(x: Tensor) -> Tensor:
    """Float32 sort keys in PyTorch's order. Infinity steps down to make room for NaN.

    Values upcast from fp16 or bf16 leave room for that. In float32, each positive number steps down
    to the one before it, as far as the smallest normal number, which two values then share.
    """
    limits, wide = torch.finfo(torch.float32), x.cast(torch.float32)
    if x.dtype == torch.float32:
        wide = where(wide > limits.tiny, wide * (1 - limits.eps / 2), wide)
    return where(~wide.unary("ISNAN"), wide.at_most(limits.max), math.inf)


def _top_places(keys: Tensor, axis: int, count: Size, most: int, largest: bool) -> Tensor:
    """The layer takes a fixed count, so a shorter axis is padded with keys that come last.

    Of equal keys it picks the earlier one, and thus never the padding.
    """
    if isinstance(count, int):
        return keys.top(axis, count, largest)[1]
    last = -math.inf if largest else math.inf
    padded = concat([keys, full(keys.net, keys.resized(axis, most), last, keys.dtype)], axis)
    return padded.top(axis, most, largest)[1].window(axis, 0, count)


def topk(
    call: Call, x: Tensor, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    table = x.with_rank(max(x.rank, 2))
    axis = dim % x.rank + table.rank - x.rank
    if x.dtype.is_floating_point:
        places = _top_places(_keys(table), axis, k, int(bounds(_count(call.node))[1]), largest)
        values = take_along(table, axis, places)
    else:
        values, places = table.top(axis, _count(call.node), largest)
    return values.with_rank(x.rank), places.with_rank(x.rank)


def sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    count = _count(call.node)
    return topk(call, x, count if isinstance(count, int) else x.shape[dim], dim, descending)


def _count(node: Node) -> Any:
    return tensors_of(node)[0].shape[arguments(node)["dim"]]


def _declines(node: Node, settings: Any) -> str | None:
    if reason := unrankable(node, settings):
        return reason
    count = _count(node)
    least, most = bounds(count)
    if not 0 < least <= most <= _MOST:
        return f"the top-k layer gives 1 to {_MOST} results"
    if isinstance(count, int):
        return None
    is_wasteful = most > _MOST_WASTE * (hint_of(count) or 0)
    if is_wasteful or not tensors_of(node)[0].is_floating_point():
        return "the number of results is dynamic"
    return None


def _ranks_rows_of_integers(node: Node) -> bool:
    return any(
        x.dim() > 1 and x.dtype in (torch.int32, torch.int64) for x in tensors_of(node.args[0])
    )


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.sort.default, sort, _declines)
    register(edits, torch.ops.aten.topk.default, topk, _declines, stock=_ranks_rows_of_integers)


def cases() -> list[Case]:
    x = torch.tensor([[3, math.nan, 1, math.inf, 2], [math.nan, 5, 0, 4, 9]])
    return [
        Case("topk beside a NaN", lambda x: x.topk(2).indices, [(x,)]),
        Case("sort along the default axis", lambda x: x.sort().values, rows()[:1]),
        Case("sort of a vector", lambda x: x.sort(0).values, [(torch.randn(5),)]),
    ]
