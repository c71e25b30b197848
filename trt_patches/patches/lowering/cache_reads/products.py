"""Attention's two products over an updated cache, in forms for which TensorRT copies nothing.

Operands are [batch, groups, rows, width], with the heads of a group stacked in the query's rows.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from trt_patches.fx.attention import regrouped
from trt_patches.fx.nodes import bounds, is_dynamic, known_equal

from .updates import Update, Write, counting, overlaid, taken_apart

_LEAST_BLOCK = 64
_LEAST_WEIGHTS = 128  # in the rows of one block
_STORED_TERMS = 16  # a much shorter sum would be unrolled, and would end no kernel


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _stored(row: Tensor) -> Tensor:
    """The same row as the result of a sum, which ends a kernel.

    TensorRT would otherwise compute a lone query anew for each key, rotary embedding and all.
    """
    width = row.shape[3]
    terms = width if width % _STORED_TERMS else _STORED_TERMS
    places, parts = counting(row, terms), row.reshape(*row.shape[:2], width // terms, 1, terms)
    return torch.where(places.unsqueeze(1) == places, parts, 0).sum(4).reshape(row.shape)


def scores(query: Tensor, keys: Update) -> Tensor:
    """The scores are float32.

    A matrix product would round them to the cache's type, or else copy the cache to widen it. Sums
    of products do neither, and TensorRT reads the cache once for several that stand side by side.
    """
    query, cache, rows = _wide(query), _wide(keys.old), query.shape[2]
    most = int(bounds(rows)[1])
    padded = query = _stored(query) if most == 1 else query
    if is_dynamic(rows):
        padded = query.index_select(2, counting(query, most) % rows)
    old = torch.cat([(cache * padded.narrow(2, n, 1)).sum(-1).unsqueeze(2) for n in range(most)], 2)
    if is_dynamic(rows):
        old = old.index_select(2, counting(query, rows))
    new = (query.unsqueeze(3) * _wide(keys.new).unsqueeze(2)).sum(-1)
    return overlaid(Update(old, new, keys.positions), 3)


def block_length(length: Any, rows: Any, written: int) -> int | None:
    """A divisor of the cache's length, if one keeps both the blocks and their number small."""
    if is_dynamic(length):
        return None
    most = int(length) // (2 * written)
    divisors = [n for n in range(2, min(most, 4096) + 1) if length % n == 0]
    height = bounds(rows)[1]
    best = max(_LEAST_BLOCK, _LEAST_WEIGHTS / height, math.sqrt(int(length) * height))
    # Unless a row of weights is a multiple of 16 bytes, both factors are copied to pad them.
    return min(divisors, key=lambda n: abs(math.log2(n / best)) + 2 * bool(n % 8), default=None)


def _in_blocks(x: Tensor, block: int) -> Tensor:
    """Turns [batch, groups, rows, length] into [batch, groups, blocks, rows, block]."""
    return x.reshape(*x.shape[:3], x.shape[3] // block, block).transpose(2, 3)


def _product(weights: Tensor, values: Tensor) -> Tensor:
    """For a single row TensorRT would copy the values, and then take a slower kernel."""
    if not known_equal(weights.shape[-2], 1):
        return weights @ values
    return (torch.cat([weights, weights], -2) @ values).narrow(-2, 0, 1)


def _mixed_blocks(weights: Tensor, values: Update) -> Tensor:
    """The product for each block. A block that was written to is recomputed from a small copy.

    A weight of 0 for the old value would not do, as that may be a NaN from uninitialised memory.
    """
    (batch, groups, length, width), block = values.old.shape, int(weights.shape[4])
    blocks = values.old.reshape(batch, groups, length // block, block, width)
    touched = values.positions.clamp(0, length - 1) // block
    places = ((touched * block).unsqueeze(1) + counting(touched, block)).reshape(-1)
    part = blocks.index_select(2, touched).reshape(batch, groups, places.shape[0], width)
    part = overlaid(values._replace(old=part), 2, places)
    part = part.reshape(batch, groups, touched.shape[0], block, width)
    new = _product(weights.index_select(2, touched), part)
    return _wide(overlaid(Update(_product(weights, blocks), new, touched), 2))


def multiplied(left: Tensor, cache: Write, block: int | None, is_flat: bool) -> Tensor:
    """`left @ cache` in blocks of that length, or without them `left @ cache.mT`."""
    update = taken_apart(cache)
    rows = regrouped(left, int(update.old.shape[1]))
    result = (
        _mixed_blocks(_in_blocks(rows, block), update).sum(2) if block else scores(rows, update)
    )
    result = regrouped(result.to(left.dtype), int(left.shape[1]))
    return result.reshape(left.shape[0] * left.shape[1], *result.shape[2:]) if is_flat else result


def _logits(query: Tensor, keys: Update, mask: Tensor | None, scale: float) -> Tensor:
    heads, groups = int(query.shape[1]), int(keys.old.shape[1])
    found = scores(regrouped(query, groups), keys) * scale
    if mask is None:
        return found
    found = regrouped(found, heads)
    found = torch.where(mask, found, -math.inf) if mask.dtype == torch.bool else found + _wide(mask)
    return regrouped(found, groups)


def _at_least(x: Tensor, least: float) -> Tensor:
    return torch.where(x > least, x, least)


def _softmax(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The softmax and its log-sum-exp, in one kernel. It is 0 where all keys are masked."""
    top = _at_least(x, torch.finfo(torch.float32).min).amax(axis, keepdim=True)
    powers = (x - top).exp()
    total = powers.sum(axis, keepdim=True)  # at least 1, or else 0
    return powers / _at_least(total, 1.0), top + total.log()


def attended(
    query: Tensor, keys: Write, values: Any, mask: Tensor | None, scale: float, block: int | None
) -> Tensor:
    """A softmax in each block and one over the blocks, so that a long cache fills the GPU.

    Without blocks, `values` is a plain tensor.
    """
    logits = _logits(query, taken_apart(keys), mask, scale)
    if block:
        weights, masses = _softmax(_in_blocks(logits, block), 4)
        shares, _ = _softmax(masses, 2)
        result = (_mixed_blocks(weights.to(query.dtype), taken_apart(values)) * shares).sum(2)
    else:
        factors = [_softmax(logits, 3)[0].to(query.dtype), values]
        # TensorRT reads the casts around an fp16 product as the type to accumulate in.
        result = _product(*(map(_wide, factors) if query.dtype == torch.float16 else factors))
    return regrouped(result.to(query.dtype), int(query.shape[1]))
