"""Comparing and broadcasting shapes whose sizes may be known only at run time."""

from __future__ import annotations

from collections.abc import Sequence

from .size import Dim, Size, highest, lowest, minimum, same, typical


def broadcast_shapes(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_size(result[axis], size)
    return tuple(result)


def _broadcast_size(a: Size, b: Size) -> Size:
    if same(a, b) or same(b, 1) or not may_be_one(a):
        return a
    if same(a, 1) or not may_be_one(b):
        return b
    chosen = a + _is_one(a) * (b - a)
    assert isinstance(chosen, Dim)
    low, high = min(lowest(a), lowest(b)), max(highest(a), highest(b))
    return Dim.opaque(chosen.net, low, high, lambda: chosen.raw, max(typical(a), typical(b)))


def broadcast_step(size: Size, target: Size) -> Size:
    if same(size, target) or not may_be_one(size):
        return 1
    return 1 - _is_one(size)


def may_be_one(size: Size) -> bool:
    return lowest(size) <= 1 <= highest(size)


def _is_one(size: Size) -> Size:
    """1 where the size is 1, else 0."""
    return 2 * minimum(size, 1) - minimum(size, 2)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))
