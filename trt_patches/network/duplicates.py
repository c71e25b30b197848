"""Adding up rows that share a key. TensorRT's scatter leaves repeated indices undefined."""

from __future__ import annotations

import torch

from .gather import put_rows, take
from .size import highest
from .tensor import Tensor, iota, where

MAX_KEYS = 4096  # the sort compares every pair of keys
RADIX = 8


def totals_by_key(keys: Tensor, rows: Tensor) -> Tensor:
    """For each row, the sum of all rows with its key.

    The rows are sorted by key and summed in a few rounds, each of which folds `RADIX` partial
    sums into one. Rows of different keys never meet in arithmetic, so integers stay exact and an
    inf or NaN stays with its key. No tensor is larger than `RADIX` times the rows, or than one
    integer for each pair of keys.
    """
    net, count = keys.net, keys.shape[0]
    if highest(count) <= 1:
        return rows
    if highest(count) > MAX_KEYS:
        raise ValueError(f"up to {highest(count)} indices to accumulate, above {MAX_KEYS}")
    number = iota(net, count)
    first = _count(keys < keys.unsqueeze(1))
    place = first + _count(keys.equals(keys.unsqueeze(1)) & (number < number.unsqueeze(1)))
    order = put_rows(number, place.unsqueeze(1), number)
    keys, rows = take(keys, 0, order), take(rows, 0, order)
    reach = 1
    while reach < highest(count):
        ahead = number.unsqueeze(1) + iota(net, RADIX) * reach
        inside = ahead.at_most(count - 1)
        joins = (ahead < count) & take(keys, 0, inside).equals(keys.unsqueeze(1))
        rows = where(joins.unsqueeze(2), take(rows, 0, inside), 0).sum(1).reshape(rows.shape)
        reach *= RADIX
    return take(rows, 0, first)


def _count(pairs: Tensor) -> Tensor:
    return pairs.cast(torch.int32).sum(1).reshape(pairs.shape[:1])
