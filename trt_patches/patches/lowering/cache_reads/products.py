"""Attention's two products over an updated cache, in forms for which TensorRT copies nothing.

Operands are [batch, groups, rows, width], with the heads of a group stacked in the query's rows.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from trt_patches.fx.attention import Attention, scale_of, shape_of
from trt_patches.fx.emit import cast, emit, number, regrouped, reshaped, sizes_of
from trt_patches.fx.nodes import bounds, is_dynamic, known_equal, value_of

from .updates import Update, counting, overlaid

aten = torch.ops.aten
_LEAST_BLOCK = 64
_LEAST_WEIGHTS = 256  # in the rows of one block


def _op(op: Any, x: Node, *args: Any) -> Node:
    return emit(x, op, x, *args)


def _wide(x: Node) -> Node:
    return cast(x, torch.promote_types(value_of(x).dtype, torch.float32))


def _swapped(x: Node, axis: int) -> Node:
    """With the next axis."""
    order = list(range(value_of(x).dim()))
    order[axis : axis + 2] = axis + 1, axis
    return _op(aten.permute.default, x, order)


def _dots(a: Node, b: Node) -> Node:
    return _op(aten.sum.dim_IntList, _op(aten.mul.Tensor, a, b), [-1])


def _stored(row: Node) -> Node:
    """The same, as the result of a sum, which ends a kernel.

    TensorRT would compute a lone query anew for each key, rotary embedding and all.
    """
    places = counting(row, sizes_of(row)[3])
    is_own = _op(aten.eq.Tensor, _op(aten.unsqueeze.default, places, 1), places)
    spread = _op(aten.where.self, is_own, row, number(row, 0))
    return _op(aten.unsqueeze.default, _op(aten.sum.dim_IntList, spread, [3]), 2)


def scores(query: Node, keys: Update) -> Node:
    """In float32.

    A matrix product would round them to the cache's type, or else copy the cache to widen it. Sums
    of products do neither, and TensorRT reads the cache once for several that stand side by side.
    """
    query, cache, rows = _wide(query), _wide(keys.old), sizes_of(query)[2]
    most = int(bounds(shape_of(query)[2])[1])
    padded = query = _stored(query) if most == 1 else query
    if not isinstance(rows, int):
        cycle = _op(aten.remainder.Scalar, counting(query, most), rows)
        padded = _op(aten.index_select.default, query, 2, cycle)
    each = (_dots(cache, _op(aten.slice.Tensor, padded, 2, n, n + 1)) for n in range(most))
    old = emit(query, aten.cat.default, [_op(aten.unsqueeze.default, row, 2) for row in each], 2)
    if padded is not query:
        old = _op(aten.index_select.default, old, 2, counting(query, rows))
    pair = _op(aten.unsqueeze.default, query, 3), _op(aten.unsqueeze.default, _wide(keys.new), 2)
    return overlaid(old, 3, _dots(*pair), keys.positions)


def block_length(length: Any, rows: Any, written: Any) -> int | None:
    """A divisor of the cache's length, if one keeps both the blocks and their number small."""
    if is_dynamic(length):
        return None
    most = int(length) // (2 * bounds(written)[1])
    divisors = [n for n in range(2, min(int(most), 4096) + 1) if length % n == 0]
    height = bounds(rows)[1]
    best = max(_LEAST_BLOCK, _LEAST_WEIGHTS / height, math.sqrt(int(length) * height))
    # Unless a row of weights is a multiple of 16 bytes, both factors are copied to pad them.
    return min(divisors, key=lambda n: abs(math.log2(n / best)) + 2 * bool(n % 8), default=None)


def _in_blocks(x: Node, block: int) -> Node:
    """[batch, groups, rows, length] as [batch, groups, blocks, rows, block]."""
    *front, length = sizes_of(x)
    return _swapped(reshaped(x, *front, length // block, block), 2)


def _product(weights: Node, values: Node) -> Node:
    """For a single row TensorRT would copy the values, and then take a slower kernel."""
    if not known_equal(shape_of(weights)[-2], 1):
        return _op(aten.matmul.default, weights, values)
    twice = emit(weights, aten.cat.default, [weights, weights], -2)
    return _op(aten.slice.Tensor, _op(aten.matmul.default, twice, values), -2, 0, 1)


def _mixed_blocks(weights: Node, values: Update) -> Node:
    """The product for each block. One that was written to is made again from a small copy.

    A weight of 0 for the old value would not do, as that may be a NaN from uninitialised memory.
    """
    batch, groups, length, width = sizes_of(values.old)
    block = int(shape_of(weights)[4])
    blocks = reshaped(values.old, batch, groups, length // block, block, width)
    inside = _op(aten.clamp.default, values.positions, 0, length - 1)
    touched = _op(aten.floor_divide.default, inside, block)
    starts = _op(aten.unsqueeze.default, _op(aten.mul.Tensor, touched, block), 1)
    places = reshaped(_op(aten.add.Tensor, starts, counting(starts, block)), -1)
    part = _op(aten.index_select.default, blocks, 2, touched)
    part = reshaped(part, batch, groups, sizes_of(places)[0], width)
    part = overlaid(part, 2, values.new, values.positions, places)
    part = reshaped(part, batch, groups, sizes_of(touched)[0], block, width)
    new = _product(_op(aten.index_select.default, weights, 2, touched), part)
    return _wide(overlaid(_product(weights, blocks), 2, new, touched))


def mixed(weights: Node, values: Update, block: int) -> Node:
    """In float32."""
    return _op(aten.sum.dim_IntList, _mixed_blocks(_in_blocks(weights, block), values), [2])


def _logits(attention: Attention, keys: Update) -> Node:
    scale = scale_of(attention.query, attention.scale)
    query = regrouped(attention.query, attention.groups)
    found = _op(aten.mul.Tensor, scores(query, keys), scale)
    if attention.mask is None:
        return found
    found = regrouped(found, attention.heads)
    if value_of(attention.mask).dtype == torch.bool:
        found = _op(aten.where.self, attention.mask, found, number(found, -math.inf))
    else:
        found = _op(aten.add.Tensor, found, _wide(attention.mask))
    return regrouped(found, attention.groups)


def _at_least(x: Node, least: float) -> Node:
    return _op(aten.where.self, _op(aten.gt.Scalar, x, least), x, number(x, least))


def _softmax(x: Node, axis: int) -> tuple[Node, Node]:
    """With its log-sum-exp, in one kernel. It is 0 where all are hidden."""
    top = _op(aten.amax.default, _at_least(x, torch.finfo(torch.float32).min), [axis], True)
    powers = _op(aten.exp.default, _op(aten.sub.Tensor, x, top))
    total = _op(aten.sum.dim_IntList, powers, [axis], True)  # at least 1, or else 0
    weights = _op(aten.div.Tensor, powers, _at_least(total, 1.0))
    return weights, _op(aten.add.Tensor, top, _op(aten.log.default, total))


def attended(attention: Attention, keys: Update, values: Update | None, block: int | None) -> Node:
    """A softmax in each block and one over the blocks, so that a long cache fills the GPU."""
    dtype, logits = value_of(attention.query).dtype, _logits(attention, keys)
    if values and block:
        weights, masses = _softmax(_in_blocks(logits, block), 4)
        shares, _ = _softmax(masses, 2)
        parts = _op(aten.mul.Tensor, _mixed_blocks(cast(weights, dtype), values), shares)
        result = _op(aten.sum.dim_IntList, parts, [2])
    else:
        weights, _ = _softmax(logits, 3)
        factors = [cast(weights, dtype), attention.value]
        # TensorRT takes casts around a product of float16 for the type to add up in.
        result = _product(*(map(_wide, factors) if dtype == torch.float16 else factors))
    return regrouped(cast(result, dtype), attention.heads)
