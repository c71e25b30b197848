"""Joins tables that are each broadcast over a grid, as rotary angles for video and images are.

TensorRT fuses the making of the tables into their concatenation, so every point of the grid works
out every table afresh. Storing each table once, padded to the full width, and then selecting among
them gives the same values in half the time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.emit import emit
from trt_patches.fx.nodes import arguments, example_size, known_equal, value_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Joining tables that are expanded over a grid, as for video rotary angles, is slow.",
    fix="Stores each table once, and selects among them.",
)

aten = torch.ops.aten
_LEAST_ELEMENTS = 2**21  # storing a table costs about 2 microseconds
_LEAST_STRETCH = 8
_MOST_TABLES = 4


def _typical_size(node: Node) -> int:
    return example_size(value_of(node))


def _table(part: Node) -> Node | None:
    """What the part is expanded from, along axes other than the last."""
    table: Any = part.args[0] if part.target is aten.expand.default else None
    if table is None or not 0 < _typical_size(table) * _LEAST_STRETCH <= _typical_size(part):
        return None
    small, large = value_of(table).shape, value_of(part).shape
    if len(small) != len(large):
        return None
    return table if isinstance(small[-1], int) and known_equal(small[-1], large[-1]) else None


def _rewrite(cat: Node) -> None:
    parts, dim = arguments(cat).values()
    result = value_of(cat)
    if result is None or not result.is_floating_point() or dim not in (-1, result.dim() - 1):
        return
    tables: list[Any] = [_table(part) for part in parts]
    distinct = list(dict.fromkeys(tables))
    if None in tables or not 1 < len(distinct) <= _MOST_TABLES:
        return
    if _typical_size(cat) < _LEAST_ELEMENTS or {value_of(t).dtype for t in tables} != {
        result.dtype
    }:
        return

    add = functools.partial(emit, cat)

    def full(shape: list[int], value: float, dtype: torch.dtype) -> Node:
        return add(aten.full.default, shape, value, dtype=dtype, device=result.device)

    def row(table: Node, value: float, dtype: torch.dtype) -> Node:
        return full([1] * (result.dim() - 1) + [value_of(table).shape[-1]], value, dtype)

    def stored(table: Node) -> Node:
        *sizes, _ = value_of(table).shape
        lead = [
            n if isinstance(n, int) else add(aten.sym_size.int, table, axis)
            for axis, n in enumerate(sizes)
        ]
        zeros = [add(aten.expand.default, row(t, 0, result.dtype), [*lead, -1]) for t in tables]
        pieces = [t if t is table else gap for t, gap in zip(tables, zeros, strict=True)]
        # Nothing is fused through a scatter.
        room = add(aten.expand.default, full([1], 0, result.dtype), [1, *lead, result.shape[-1]])
        padded = add(aten.unsqueeze.default, add(aten.cat.default, pieces, -1), 0)
        written = add(aten.index_put.default, room, [full([1], 0, torch.int32)], padded)
        return add(aten.squeeze.dims, written, [0])

    with cat.graph.inserting_before(cat):
        joined = stored(distinct[-1])
        for table in reversed(distinct[:-1]):
            columns = add(aten.cat.default, [row(t, t is table, torch.bool) for t in tables], -1)
            joined = add(aten.where.self, columns, stored(table), joined)
    if known_equal(value_of(joined).shape, result.shape):  # else an axis is broadcast in them all
        cat.replace_all_uses_with(joined)
        journal.note(__name__)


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


def _grid(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    shape = (rows.shape[0], columns.shape[0], -1)
    return torch.cat([rows.sin()[:, None].expand(shape), columns.cos()[None].expand(shape)], -1)


def _joins_no_grid(case: Case, compile: Compile) -> str | None:
    """A timing would depend on the machine, so this looks for the slow form."""
    joined: list[int] = []

    def record(inner: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        cats = gm.graph.find_nodes(op="call_function", target=aten.cat.default)
        joined.extend(map(_typical_size, cats))
        return inner(gm, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("convert_module"), record, outermost=True)
        compile(case)
    slow = max(joined, default=0) >= _LEAST_ELEMENTS
    return "every point of the grid works out each table" if slow else None


def cases() -> list[Case]:
    return [
        Case(
            "tables joined over a grid",
            _grid,
            [(torch.randn(256, 32), torch.randn(256, 32))],
            inspect=_joins_no_grid,
        )
    ]
