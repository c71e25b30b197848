"""Recognises a tensor as an input with a few positions replaced, and keeps the two apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from trt_patches.fx.attention import origin, shape_of
from trt_patches.fx.emit import cast, emit, sizes_of
from trt_patches.fx.nodes import arguments, bounds, known_equal, value_of

aten = torch.ops.aten
_MOST_POSITIONS = 16


@dataclass(frozen=True)
class Write:
    node: Node
    axis: int
    new: Node
    where: Any  # a vector of positions, or the first of them
    views: tuple[Node, ...] = ()  # from the written tensor to the one that is read

    @property
    def count(self) -> Any:
        if self.node.target is aten.slice_scatter.default:
            return shape_of(self.new)[self.axis]
        return 1 if self.node.target is aten.select_scatter.default else shape_of(self.where)[0]


@dataclass(frozen=True)
class Update:
    """`old`, except that along some axis it has `new` at `positions`, which may lie beyond it."""

    old: Node
    new: Node
    positions: Node


def write_behind(node: Node, axis: int) -> Write | None:
    """Of a few positions along that axis, to an input that nothing needs back."""
    views: list[Node] = []
    while True:
        node = origin(node)
        if node.target is aten.permute.default:
            axis = node.args[1][axis] % value_of(node).dim()  # type: ignore[index, operator]
        elif not _is_prefix(node, axis):
            break
        views.insert(0, node)
        node = node.all_input_nodes[0]
    found = _operands(node, axis)
    if (
        not found
        or not _is_input(node.all_input_nodes[0])
        or not value_of(node).is_floating_point()
    ):
        return None
    write = Write(node, axis, *found, tuple(views))
    least, most = bounds(write.count)
    is_kept = any(user.op == "output" or user.target is aten.copy_.default for user in node.users)
    return write if 0 < least <= most <= _MOST_POSITIONS and not is_kept else None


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
    """Adds its nodes at the graph's insertion point."""
    old, new, axis = write.node.all_input_nodes[0], write.new, write.axis
    if write.node.target is aten.select_scatter.default:
        new = emit(new, aten.unsqueeze.default, new, axis)
    if write.node.target in (aten.index_put.default, aten.index_copy.default):
        positions = cast(write.where, torch.int64)
    else:
        positions = emit(old, aten.add.Tensor, counting(old, sizes_of(new)[axis]), write.where)
    shape = sizes_of(old)
    from_the_end = emit(old, aten.add.Tensor, positions, shape[axis])
    is_negative = emit(old, aten.lt.Scalar, positions, 0)
    positions = emit(old, aten.where.self, is_negative, from_the_end, positions)
    [shape[axis]] = sizes_of(positions)
    new = cast(new, value_of(old).dtype)
    if not known_equal(shape_of(new), value_of(shape)):
        new = emit(old, aten.expand.default, new, shape)
    for view in write.views:
        old = emit(view, view.target, old, *view.args[1:], **view.kwargs)
        if view.target is aten.permute.default:
            new = emit(view, view.target, new, *view.args[1:])
    return Update(old, new, positions)


def counting(like: Node, count: Any) -> Node:
    device = value_of(like).device
    return emit(like, aten.arange.start_step, 0, count, dtype=torch.int64, device=device)


def overlaid(old: Node, axis: int, new: Node, positions: Node, places: Node | None = None) -> Node:
    """A select, which TensorRT fuses with what reads it, where a scatter would copy `old`.

    `places` says which position each entry of `old` stands for, if not its own.
    """
    places = places or counting(old, sizes_of(old)[axis])
    if known_equal(shape_of(positions), (1,)):
        is_new = emit(old, aten.eq.Tensor, places, positions)
    else:
        column = emit(old, aten.unsqueeze.default, places, 1)
        hits = cast(emit(old, aten.eq.Tensor, column, positions), torch.int64)
        numbers = emit(old, aten.add.Tensor, counting(old, sizes_of(positions)[0]), 1)
        last = emit(old, aten.amax.default, emit(old, aten.mul.Tensor, hits, numbers), [1])
        is_new = emit(old, aten.gt.Scalar, last, 0)
        which = emit(old, aten.sub.Tensor, last, cast(is_new, torch.int64))
        new = emit(old, aten.index_select.default, new, axis, which)
    for _ in range(axis + 1, value_of(old).dim()):
        is_new = emit(old, aten.unsqueeze.default, is_new, -1)
    return emit(old, aten.where.self, is_new, new, old)


def read_layers_directly(graph: Graph) -> bool:
    """Where all layers share one cache, `cache[n]` need not wait for the whole to be rebuilt."""
    changed = False
    for node in graph.find_nodes(op="call_function", target=aten.select.int):
        whole, dim, index = arguments(node).values()
        if not _is_input(_before_writes(whole)) or not _is_count(index):
            continue
        while whole.target is aten.select_scatter.default:
            before, part, along, place = arguments(whole).values()
            if along != dim or not _is_count(place):
                break
            changed = True
            if place == index:
                node.replace_all_uses_with(part)
                break
            node.update_arg(0, whole := before)
    return changed


def _before_writes(node: Node) -> Node:
    while node.target is aten.select_scatter.default:
        node = node.all_input_nodes[0]
    return node


def _is_count(index: Any) -> bool:
    return isinstance(index, int) and index >= 0
