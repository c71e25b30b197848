"""Joins tables that are each broadcast over a grid, as rotary angles for video and images are.

In a concatenation of expanded tables every element works out an index for every part. Selecting
among the tables, each padded to the full width, gives the same values in a shorter kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import upstream
from ..edits import Edits
from ..graph import arguments, bounds, known_equal, value_of

aten = torch.ops.aten
_LEAST_STRETCH = 4
_MOST_TABLES = 4


def _table(part: Node) -> Node | None:
    """What the part is expanded from, along axes other than the last."""
    if part.target is not aten.expand.default:
        return None
    table: Any = part.args[0]
    small, large = value_of(table).shape, value_of(part).shape
    if (
        len(small) != len(large)
        or not isinstance(small[-1], int)
        or not known_equal(small[-1], large[-1])
    ):
        return None
    pairs = zip(small, large, strict=True)
    stretched = any(known_equal(a, 1) and bounds(b)[1] >= _LEAST_STRETCH for a, b in pairs)
    return table if stretched and small[-1] else None


def _rewrite(cat: Node) -> None:
    parts, dim = arguments(cat).values()
    result = value_of(cat)
    if result is None or not result.is_floating_point() or dim not in (-1, result.dim() - 1):
        return
    tables: list[Any] = [_table(part) for part in parts]
    distinct = list(dict.fromkeys(tables))
    if None in tables or not 1 < len(distinct) <= _MOST_TABLES:
        return
    if any(value_of(table).dtype != result.dtype for table in distinct):
        return

    def emit(op: Any, *args: Any, **kwargs: Any) -> Node:
        node = cat.graph.call_function(op, args, kwargs)
        with result.fake_mode:
            node.meta = {**cat.meta, "val": op(*value_of(args), **kwargs)}
        node.meta.pop("tensor_meta", None)
        return node

    def row(table: Node, value: float, dtype: torch.dtype) -> Node:
        shape = [1] * (result.dim() - 1) + [value_of(table).shape[-1]]
        return emit(aten.full.default, shape, value, dtype=dtype, device=result.device)

    def padded(table: Node) -> Node:
        sizes = value_of(table).shape[:-1]
        lead = [
            n if isinstance(n, int) else emit(aten.sym_size.int, table, i)
            for i, n in enumerate(sizes)
        ]
        pieces = [
            t if t is table else emit(aten.expand.default, row(t, 0, result.dtype), [*lead, -1])
            for t in tables
        ]
        return emit(aten.cat.default, pieces, -1)

    with cat.graph.inserting_before(cat):
        joined = padded(distinct[-1])
        for table in reversed(distinct[:-1]):
            columns = emit(aten.cat.default, [row(t, t is table, torch.bool) for t in tables], -1)
            joined = emit(aten.where.self, columns, padded(table), joined)
    if known_equal(value_of(joined).shape, result.shape):  # else an axis is broadcast in them all
        cat.replace_all_uses_with(joined)


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    before = len(gm.graph.nodes)
    for cat in gm.graph.find_nodes(op="call_function", target=aten.cat.default):
        _rewrite(cat)
    if len(gm.graph.nodes) > before:
        gm.graph.eliminate_dead_code()
        gm.recompile()
    return inner(gm, *args, **kwargs)


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("post_lowering"), _lower)
