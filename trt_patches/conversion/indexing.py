"""Reading and writing a tensor by integer indices or by a mask, with PyTorch's indexing rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from trt_patches.fx.nodes import bounds
from trt_patches.network import (
    Size,
    Tensor,
    accumulator,
    broadcast_shapes,
    concat,
    full,
    highest,
    iota,
    lowest,
    maximum,
    position_type,
    product,
    put_rows,
    same,
    take,
    typical,
    where,
)
from trt_patches.network.duplicates import MAX_KEYS, RADIX, totals_by_key
from trt_patches.network.scan import running_sum
from trt_patches.upstream.pytorch import hint_of

from .limits import MAX_VOLUME, largest_size, largest_volume

_WIDE_ROW = 8  # narrower rows would cost about as much in coordinates as in data
# Elements to accumulate, in the example and at most. Each takes about 0.4 ns and 32 bytes.
_WORTH_SORTING, _WORTH_RESERVING = 2**18, 2**21


def put(x: Tensor, indices: Mapping[int, Tensor], values: Tensor, accumulate: bool) -> Tensor:
    """`x[indices] = values`, or `+=`. The keys of `indices` are the indexed axes, in order."""
    axes = list(indices)
    shape = broadcast_shapes(*(index.shape for index in indices.values()))
    if any(highest(size) == 0 for size in (*shape, *x.shape)):
        return x
    at = _place_of_indices(axes)
    free = [size for axis, size in enumerate(x.shape) if axis not in indices]
    values = values.cast(x.dtype).broadcast_to((*free[:at], *shape, *free[at:]))
    values = values.flatten(at, at + len(shape))
    positions = {
        axis: _position(index, x.shape[axis]).broadcast_to(shape).flatten()
        for axis, index in indices.items()
    }
    if accumulate:
        values = _accumulated(x, positions, values.move([at], 0)).move([0], at)
    only_indexed_lead = all(axis in indices or same(x.shape[axis], 1) for axis in range(axes[-1]))
    has_wide_rows = typical(product(x.shape[axes[-1] + 1 :])) >= _WIDE_ROW
    # With repeats, the updates can outnumber the slices, which the scatter layer cannot take.
    fits = highest(values.shape[at] - product(x.shape[axis] for axis in axes)) <= 0
    if fits and (only_indexed_lead or has_wide_rows):
        return _scatter_rows(x, positions, values, at)
    return _select_through_map(x, positions, values, at)


def get(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    """`x[indices]`"""
    axes = list(indices)
    at = _place_of_indices(axes)
    positions = {axis: _position(index, x.shape[axis]) for axis, index in indices.items()}
    return take(x.move(axes, at).flatten(at, at + len(axes)), at, _flat(x, positions))


def _place_of_indices(axes: Sequence[int]) -> int:
    """Where the index axes go: where the indexed axes were, or first if those are not adjacent."""
    return axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0


def _position(index: Tensor, size: Size) -> Tensor:
    """Makes an index non-negative. An index that is out of range becomes `size`."""
    if index.dtype != torch.int64:
        index = index.cast(position_type(size))
    index = where(index < 0, index + size, index)
    return where(index > -1, index.at_most(size), size).cast(position_type(size))


def _scatter_rows(x: Tensor, positions: Mapping[int, Tensor], values: Tensor, at: int) -> Tensor:
    """Scatters once into `x` as it is: a reshape or transpose around it costs a second copy."""
    depth = max(positions) + 1
    grid = values.shape[: depth - len(positions) + 1]  # the leading free axes, and the count
    places = iter(axis for axis in range(len(grid)) if axis != at)
    columns = [
        positions[axis].along(at, len(grid))
        if axis in positions
        else iota(x.net, x.shape[axis]).along(next(places), len(grid))
        for axis in range(depth)
    ]
    dtype = functools.reduce(torch.promote_types, (column.dtype for column in columns))
    columns = [column.cast(dtype) for column in columns]
    coordinates = concat([c.broadcast_to(grid).unsqueeze(len(grid)) for c in columns], len(grid))
    if not isinstance(product(grid), int):  # else every element works out its own coordinates
        coordinates, values = coordinates.flatten(0, len(grid)), values.flatten(0, len(grid))
    return put_rows(x, coordinates, values)


def _select_through_map(
    x: Tensor, positions: Mapping[int, Tensor], values: Tensor, at: int
) -> Tensor:
    """Scatters only the number of each update, then reads each slice from `x` or the updates."""
    moved = x.move(list(positions), at)
    old, keys = moved.flatten(at, at + len(positions)), _flat(x, positions)
    size, count = old.shape[at], values.shape[at]
    room = full(x.net, (maximum(size, count),), 0, torch.int32)
    writers = put_rows(room, keys.unsqueeze(1), iota(x.net, count) + 1).window(0, 0, size)
    new = take(_not_empty(values, at), at, (writers - 1).at_least(0))
    result = where((writers > 0).along(at, old.rank), new, old)
    return _moved_back(result.reshape(moved.shape), list(positions), at)


def _accumulated(x: Tensor, positions: Mapping[int, Tensor], values: Tensor) -> Tensor:
    """The final contents of each indexed slice, so that repeated indices all write the same."""
    keys, dtype = _flat(x, positions), accumulator(x.dtype)
    merged = x.move(list(positions), 0).flatten(0, len(positions))
    old = take(merged, 0, keys.at_most(merged.shape[0] - 1)).cast(dtype)
    added = totals_by_key(keys, values.cast(dtype).flatten(1))
    return (old + added.reshape(values.shape)).cast(x.dtype)


def _flat(x: Tensor, positions: Mapping[int, Tensor]) -> Tensor:
    """One position in the merged indexed axes; their total size if any is out of range."""
    (first, flat), *rest = positions.items()
    total, dtype = x.shape[first], position_type(product(x.shape[axis] for axis in positions))
    flat = flat.cast(dtype)
    for axis, position in rest:
        size, position = x.shape[axis], position.cast(dtype)
        flat = where((flat < total) & (position < size), flat * size + position, total * size)
        total = total * size
    return flat


def put_masked(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`x[..., mask] = values`, or `+=`, with the mask's axes starting at `dim`. No nonzero."""
    if any(highest(size) == 0 for size in x.shape):
        return x
    values = values.cast(x.dtype).with_rank(x.rank - mask.rank + 1)
    if same(values.shape[dim], 1):
        values = values.unflatten(dim, *[1] * mask.rank)
    else:
        values = spread(values, dim, mask)
    if accumulate:
        dtype = accumulator(x.dtype)
        values = (x.cast(dtype) + values.cast(dtype)).cast(x.dtype)
    return where(mask.along(dim, x.rank), values, x)


def spread(values: Tensor, dim: int, mask: Tensor) -> Tensor:
    """Replaces an axis by the mask's axes, with the k-th value at the k-th true position."""
    number = (
        running_sum(mask.cast(position_type(product(mask.shape))).flatten(), 0).reshape(mask.shape)
        - 1
    )
    return pick(values, dim, number)


def pick(values: Tensor, dim: int, index: Tensor) -> Tensor:
    """`take` with a clamped index, from an axis that may be empty."""
    return take(_not_empty(values, dim), dim, index.at_most(values.shape[dim] - 1).at_least(0))


def _not_empty(x: Tensor, dim: int) -> Tensor:
    return x.pad(dim, x.shape[dim] + 1) if lowest(x.shape[dim]) < 1 else x


def _moved_back(x: Tensor, axes: Sequence[int], at: int) -> Tensor:
    """Undoes `move(axes, at)`."""
    rest = [axis for axis in range(x.rank) if axis not in axes]
    order = [*rest[:at], *axes, *rest[at:]]
    return x.permute([order.index(axis) for axis in range(x.rank)])


def aligned_sizes(indices: Iterable[torch.Tensor]) -> Iterator[tuple[Any, ...]]:
    """For each axis of their broadcast, last first, the size that each index has there."""
    return zip_longest(*(reversed(index.shape) for index in indices), fillvalue=1)


def cannot_accumulate(x: torch.Tensor, indices: Mapping[int, torch.Tensor]) -> str | None:
    """Says why an engine cannot accumulate, given the example values of `put`'s operands."""
    axes = aligned_sizes(indices.values())
    count = math.prod(max(bounds(size)[1] for size in sizes) for sizes in axes)
    if count > MAX_KEYS:
        return f"it can have more than {MAX_KEYS} indices to accumulate"
    row = largest_volume(size for axis, size in enumerate(x.shape) if axis not in indices)
    return "its partial sums could exceed int32" if count * row * RADIX > MAX_VOLUME else None


def slow_to_accumulate(x: torch.Tensor, indices: Mapping[int, torch.Tensor]) -> str | None:
    """PyTorch adds atomically, which outweighs the split of the engine for many values."""
    axes = [max(sizes, key=largest_size) for sizes in aligned_sizes(indices.values())]
    shape = [*axes, *(size for axis, size in enumerate(x.shape) if axis not in indices)]
    usual = math.prod(n if isinstance(n, int) else hint_of(n) or 0 for n in shape)
    is_slow = usual > _WORTH_SORTING or largest_volume(shape) > _WORTH_RESERVING
    return "PyTorch is faster at accumulating so many values" if is_slow else None
