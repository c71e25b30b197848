"""Joins tables that are each broadcast over a grid, as rotary angles for video and images are.

TensorRT fuses the making of the tables into their concatenation, so every point of the grid works
out every table afresh. Storing each table once, padded to the full width, and then selecting among
them gives the same values in half the time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.nodes import arguments, example_size, known_equal, value_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes

PATCH = Patch(
    fault="Concatenating tables that are expanded over a grid, as for video rotary angles, is "
    "slow.",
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


def _check(cat: Node) -> Match | None:
    parts, dim = arguments(cat).values()
    result = value_of(cat)
    if result is None or not result.is_floating_point() or dim not in (-1, result.dim() - 1):
        return None
    tables: list[Any] = [_table(part) for part in parts]
    if None in tables or not 1 < len(set(tables)) <= _MOST_TABLES:
        return None
    spans_the_grid = all(
        any(known_equal(table.shape[axis], size) for table in value_of(tables))
        for axis, size in enumerate(result.shape[:-1])
    )
    has_one_type = {table.dtype for table in value_of(tables)} == {result.dtype}
    is_large = _typical_size(cat) >= _LEAST_ELEMENTS
    return Match(*tables) if spans_the_grid and has_one_type and is_large else None


def _row(table: Tensor, value: float, dtype: torch.dtype) -> Tensor:
    shape = [1] * (table.dim() - 1) + [table.shape[-1]]
    return torch.full(shape, value, dtype=dtype, device=table.device)


def _stored(table: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """The table at its own columns, and zeros elsewhere. Nothing is fused through a scatter."""
    lead = table.shape[:-1]
    pieces = [t if t is table else _row(t, 0, t.dtype).expand(*lead, -1) for t in tables]
    padded = torch.cat(pieces, -1).unsqueeze(0)
    zero, first = (table.new_full([1], 0, dtype=dtype) for dtype in (table.dtype, torch.int32))
    return zero.expand(1, *lead, padded.shape[-1]).index_put((first,), padded).squeeze((0,))


def _selected(*tables: Tensor) -> Tensor:
    *others, last = dict.fromkeys(tables)
    joined = _stored(last, tables)
    for table in reversed(others):
        columns = torch.cat([_row(t, t is table, torch.bool) for t in tables], -1)
        joined = torch.where(columns, _stored(table, tables), joined)
    return joined


RULE = Rule(calls_of({aten.cat.default}), _check, _selected, Purpose.SPEED)


def install(edits: Edits) -> None:
    rewrite(edits, route.SPEED_UP, RULE)


def _grid(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    shape = (rows.shape[0], columns.shape[0], -1)
    return torch.cat([rows.sin()[:, None].expand(shape), columns.cos()[None].expand(shape)], -1)


def _joins_no_grid(case: Case, compile: Compile) -> str | None:
    cats = (node for node in lowered_nodes(case, compile) if node.target is aten.cat.default)
    slow = any(_typical_size(cat) >= _LEAST_ELEMENTS for cat in cats)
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
