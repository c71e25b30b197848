"""Recognises a tensor as an input with a few positions replaced, and keeps the two apart."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.attention import origin, shape_of
from trt_patches.fx.nodes import arguments, bounds, known_equal, value_of
from trt_patches.pipeline import Match

aten = torch.ops.aten
_MOST_POSITIONS = 16


class Write(NamedTuple):
    """A write to a cache. Its fields are nodes, for which a replacement function gets tensors."""

    op: Any
    old: Any
    axis: int
    new: Any
    where: Any  # a vector of positions, or the first of them
    most: int  # positions
    views: tuple[Any, ...]  # the operators and arguments from the written tensor to the one read


class Update(NamedTuple):
    """`old`, except that along some axis it has `new` at `positions`, which may lie beyond it."""

    old: Tensor
    new: Tensor
    positions: Tensor


def write_behind(node: Node, axis: int) -> Write | None:
    """Finds a write of a few positions along that axis, to an input that nothing needs back."""
    views: list[Any] = []
    while True:
        node = origin(node)
        if node.target is aten.permute.default:
            axis = node.args[1][axis] % value_of(node).dim()  # type: ignore[index, operator]
        elif not _is_prefix(node, axis):
            break
        views.insert(0, (node.target, [*arguments(node).values()][1:]))
        node = node.all_input_nodes[0]
    found = _operands(node, axis)
    if (
        not found
        or not _is_input(node.all_input_nodes[0])
        or not value_of(node).is_floating_point()
    ):
        return None
    new, where = found
    if node.target is aten.slice_scatter.default:
        least, most = bounds(shape_of(new)[axis])
    else:
        least, most = bounds(
            1 if node.target is aten.select_scatter.default else shape_of(where)[0]
        )
    is_kept = any(user.op == "output" or user.target is aten.copy_.default for user in node.users)
    if is_kept or not 0 < least <= most <= _MOST_POSITIONS:
        return None
    return Write(node.target, node.all_input_nodes[0], axis, new, where, int(most), tuple(views))


def _is_prefix(node: Node, axis: int) -> bool:
    if node.target is not aten.slice.Tensor:
        return False
    _, dim, start, _, step = arguments(node).values()
    return dim % value_of(node).dim() == axis and start in (None, 0) and step == 1


def _is_input(node: Node) -> bool:
    node = origin(node)
    is_part = node.target is aten.select.int
    return _is_input(node.all_input_nodes[0]) if is_part else node.op == "placeholder"


def _operands(node: Node, axis: int) -> tuple[Node, Any] | None:
    rank = value_of(node).dim()
    if node.target is aten.index_put.default:
        _, indices, new, accumulate = arguments(node).values()
        given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
        if accumulate or len(given) != 1 or value_of(new).dim() > rank:
            return None
        [(dim, where)] = given
    elif node.target is aten.index_copy.default:
        _, dim, where, new = arguments(node).values()
    elif node.target in (aten.slice_scatter.default, aten.select_scatter.default):
        _, new, dim, start, *rest = arguments(node).values()
        start = start or 0
        is_inside = bounds(value_of(start))[0] >= 0 or (
            isinstance(start, int) and -start <= bounds(shape_of(node)[axis])[0]
        )
        return (new, start) if dim % rank == axis and is_inside and rest[1:] in ([], [1]) else None
    else:
        return None
    is_vector = value_of(where).dim() == 1 and value_of(where).dtype in (torch.int32, torch.int64)
    return (new, where) if dim % rank == axis and is_vector else None


def taken_apart(write: Write) -> Update:
    old, new, axis = write.old, write.new, write.axis
    if write.op is aten.select_scatter.default:
        new = new.unsqueeze(axis)
    if write.op in (aten.index_put.default, aten.index_copy.default):
        positions = write.where.long()
    else:
        positions = counting(old, new.shape[axis]) + write.where
    positions = torch.where(positions < 0, positions + old.shape[axis], positions)
    shape = [*old.shape[:axis], positions.shape[0], *old.shape[axis + 1 :]]
    new = new.to(old.dtype)
    new = new if known_equal(new.shape, shape) else new.expand(shape)
    for view, args in write.views:
        old, new = view(old, *args), view(new, *args) if view is aten.permute.default else new
    return Update(old, new, positions)


def counting(like: Tensor, count: Any) -> Tensor:
    return torch.arange(count, dtype=torch.int64, device=like.device)


def overlaid(update: Update, axis: int, places: Tensor | None = None) -> Tensor:
    """A select, which TensorRT fuses with what reads it, where a scatter would copy `old`.

    `places` says which position each entry of `old` stands for, if not its own.
    """
    old, new, positions = update
    places = counting(old, old.shape[axis]) if places is None else places
    if known_equal(positions.shape, (1,)):
        is_new = places == positions
    else:
        hits = (places.unsqueeze(1) == positions).long()
        last = (hits * (counting(old, positions.shape[0]) + 1)).amax(1)
        is_new = last > 0
        new = new.index_select(axis, last - is_new.long())
    for _ in range(axis + 1, old.dim()):
        is_new = is_new.unsqueeze(-1)
    return torch.where(is_new, new, old)


def layer_of_a_cache(node: Node) -> Match | None:
    """Where all layers share one cache, `cache[n]` need not wait for the whole to be rebuilt."""
    whole, dim, index = arguments(node).values()
    if not _is_input(_before_writes(whole)) or not _is_count(index):
        return None
    while whole.target is aten.select_scatter.default:
        before, part, along, place = arguments(whole).values()
        if along != dim or not _is_count(place):
            break
        if place == index:
            return Match(part)
        whole = before
    return None if whole is node.args[0] else Match(whole, dim, index)


def layer(x: Tensor, *place: int) -> Tensor:
    return x.select(*place) if place else x


def _before_writes(node: Node) -> Node:
    while node.target is aten.select_scatter.default:
        node = node.all_input_nodes[0]
    return node


def _is_count(index: Any) -> bool:
    return isinstance(index, int) and index >= 0
