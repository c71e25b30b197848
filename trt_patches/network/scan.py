"""Running sums that are fast at any shape.

The cumulative layer gives each row one thread block, which walks along it. That is fast only for
many contiguous rows of moderate length, so other shapes are brought into that form.
"""

from __future__ import annotations

import functools
import math
import operator

import tensorrt as trt
import torch

from .size import Size, ceil_div, highest, product, typical
from .tensor import Tensor, iota, scalar, where

_SHORT = 16  # up to this length, adding the slices up beats a thread block for each row
_MANY_SHORT_ROWS = 2048
_SMALL = range(128, 2049, _SHORT)  # lengths at which one fused kernel can beat the layer
_FEW_PAIRS = 2**23  # of positions, over all rows
_FEW_ROWS = 192  # about as many as a large GPU scans at once
_LONG = 4096
_BLOCK = 2048
_MODEST = 2**25  # elements, of which two copies take 256 MB
_FEW_BLOCKS = 256  # up to this many, one masked sum gives every block's offset


def scan(x: Tensor, dim: int, exclusive: bool = False) -> Tensor:
    """Running sums by one cumulative layer."""
    axis = scalar(x.net, dim, torch.int32).raw
    op = trt.CumulativeOperation.SUM
    return x.result(x.net.raw.add_cumulative(x.raw, axis, op, exclusive, False))


def running_sum(x: Tensor, dim: int, fanned_out: bool = True) -> Tensor:
    """`fanned_out` if a larger tensor may be made from the sums, as an embedding makes one.

    TensorRT would fuse plain additions into that, and repeat them for each of its elements.
    """
    length = x.shape[dim]
    if highest(length) <= 1 or any(highest(size) == 0 for size in x.shape):
        return x
    rows = typical(product(x.shape[:dim] + x.shape[dim + 1 :]))
    if isinstance(length, int) and length <= _SHORT and rows >= _MANY_SHORT_ROWS:
        return _unrolled(x, dim, length)
    if dim == x.rank - 1 and _is_small(x) and not fanned_out:
        return _in_groups(x.flatten(0, dim)).reshape(x.shape)
    if not _affords_copies(x):
        return scan(x, dim)
    if (typical(product(x.shape[dim + 1 :])) > 1 and rows > _FEW_ROWS) or _is_long(length, rows):
        last = x.rank - 1
        moved = x.move([dim], last)
        scanned = _blocked(moved) if _is_long(length, rows) else scan(moved, last)
        return scanned.move([last], dim)
    return scan(x, dim)


def _affords_copies(x: Tensor) -> bool:
    """Whether there is memory for the two copies that transposing or blocking takes.

    They are reserved at the profile's maximum size.
    """
    most = math.prod(map(highest, x.shape))
    return most <= max(_MODEST, 4 * math.prod(map(typical, x.shape)))


def _is_long(length: Size, rows: float) -> bool:
    return rows <= _FEW_ROWS and (typical(length) >= _LONG or highest(length) >= 4 * _LONG)


def _is_small(x: Tensor) -> bool:
    length, count = x.shape[-1], product(x.shape)
    static = isinstance(length, int) and isinstance(count, int)
    return static and length in _SMALL and highest(count * length) <= _FEW_PAIRS


def _in_groups(x: Tensor) -> Tensor:
    """Each short group of a row adds up, by itself, everything that comes before it."""
    length = x.shape[1]
    starts = iota(x.net, length // _SHORT).unsqueeze(1) * _SHORT
    offsets = where(iota(x.net, length) < starts, x.unsqueeze(1), 0).sum(2)
    return _unrolled(x.unflatten(1, length // _SHORT, _SHORT), 2, _SHORT) + offsets


def _unrolled(x: Tensor, dim: int, length: int) -> Tensor:
    position = iota(x.net, length).along(dim, x.rank)
    terms = [where(position > i - 1, x.window(dim, i, 1), 0) for i in range(length)]
    return functools.reduce(operator.add, terms)


def _blocked(x: Tensor) -> Tensor:
    """Scans the last axis block by block, then adds to each block the total of those before it."""
    shape, length = x.shape, x.shape[-1]
    size = _block_size(length)
    count = ceil_div(length, size)
    blocks = scan(x.flatten(0, x.rank - 1).pad(1, count * size).unflatten(1, count, size), 2)
    totals = blocks.window(2, size - 1, 1).flatten(1)
    if highest(count) <= _FEW_BLOCKS:
        number = iota(x.net, count)
        offsets = where(number < number.unsqueeze(1), totals.unsqueeze(1), 0).sum(2)
    else:
        offsets = scan(totals, 1, exclusive=True).unsqueeze(2)
    return (blocks + offsets).flatten(1).window(1, 0, length).reshape(shape)


def _block_size(length: Size) -> int:
    """A divisor of the length saves the copy that padding costs."""
    if not isinstance(length, int):
        return _BLOCK
    sizes = [*range(_BLOCK, _BLOCK * 3 // 4, -1), *range(_BLOCK, min(2 * _BLOCK + 1, length))]
    return next((size for size in sizes if length % size == 0), _BLOCK)
