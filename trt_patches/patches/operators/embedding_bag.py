"""aten._embedding_bag"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches.conversion.limits import MAX_VOLUME, largest_volume
from trt_patches.conversion.register import Call, register
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import arguments, known_equal, value_of
from trt_patches.network import Tensor, accumulator, concat, full, iota, take, where
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, calls_of, rewrite, route
from trt_patches.pipeline.placement import may_choose

PATCH = Patch(
    fault="`padding_idx` is ignored, which is silently wrong. With frozen weights `embedding_bag` "
    "runs in PyTorch, which splits the engine.",
    fix="Converts it to a gather and a masked reduction.",
)

_TARGETS = overloads("_embedding_bag _embedding_bag_forward_only")
_SUM, _MEAN = 0, 1
_EVEN = "trt_patches_even_bags"  # in a node's meta: all its bags have one length
_MOST_MASKED = 2**26  # each ragged bag looks at every row


def embedding_bag(
    call: Call,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor]:
    dtype, bags, count = accumulator(call.dtype), offsets.shape[0], indices.shape[0]
    is_even = call.node.meta.get(_EVEN)
    grid = (bags, count // bags) if is_even else (1, count)
    indices = indices.reshape(grid)
    counted = ~indices.equals(padding_idx)
    if not is_even:
        counted = counted & _members(offsets, indices, include_last_offset)
    rows = take(weight, 0, indices).cast(dtype)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.cast(dtype).reshape((*grid, 1))
    counted = counted.unsqueeze(2)
    sizes = counted.cast(dtype).sum(1)
    if mode in (_SUM, _MEAN):
        total = where(counted, rows, 0).sum(1)
        result = total / sizes.at_least(1) if mode == _MEAN else total
    else:
        result = where(sizes > 0, where(counted, rows, -math.inf).max(1), 0)
    return (result.flatten(0, 2),)


def _members(offsets: Tensor, indices: Tensor, include_last_offset: bool) -> Tensor:
    """For each bag, which of the indices are its own."""
    count = indices.shape[1]
    if not include_last_offset:
        offsets = concat([offsets, full(offsets.net, (1,), count, offsets.dtype)], 0)
    starts, ends = (offsets.window(0, i, offsets.shape[0] - 1).unsqueeze(1) for i in (0, 1))
    place = iota(offsets.net, count).cast(offsets.dtype)
    return ~(place < starts) & (place < ends)


def _declines(node: Node, settings: Any) -> str | None:
    weight, indices, offsets = value_of(node.args[:3])
    if any(user.args[1:] != (0,) and user.users for user in node.users):
        return "its results for the backward pass are read"
    bags = offsets.shape[0] - int(arguments(node)["include_last_offset"])
    if indices.dim() != 1 or any(known_equal(n, 0) for n in (bags, *indices.shape)):
        return "it has no plain list of indices, or no bags"
    gathered = (*indices.shape, weight.shape[1])
    if node.meta.get(_EVEN):
        return "its rows could exceed int32" if largest_volume(gathered) > MAX_VOLUME else None
    most = _MOST_MASKED if may_choose(settings) else MAX_VOLUME
    if largest_volume((bags, *gathered)) > most:
        return "PyTorch is faster for so many ragged bags"
    return None


def _mark_even_bags(gm: GraphModule) -> None:
    """A matrix of indices gets offsets that count in steps. Later they are folded or split off."""
    for node in calls_of(_TARGETS)(gm.graph):
        given = arguments(node)
        if given["offsets"].target is torch.ops.aten.arange.start_step:
            start, end, step, *_ = value_of([*arguments(given["offsets"]).values()])
            count = value_of(given["indices"]).shape[0]
            is_even = known_equal((start, end, count % step), (0, count, 0))
            node.meta[_EVEN] = is_even and not given["include_last_offset"]


def install(edits: Edits) -> None:
    for target in _TARGETS:
        register(edits, target, embedding_bag, _declines)
    rewrite(edits, route.SPEED_UP, Pass(_mark_even_bags, Purpose.SPEED))


def cases() -> list[Case]:
    return [
        Case(
            "bags with padding",
            lambda ids, table: F.embedding_bag(ids, table, padding_idx=1),
            [(torch.tensor([[0, 1, 2], [1, 1, 3]]), torch.randn(4, 8))],
        )
    ]
