"""Joins the writes of a loop that fills a tensor row by row.

PyTorch traces each as a copy of the whole tensor, and TensorRT's build time grows with the square
of the length of such a chain.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes

PATCH = Patch(
    fault="A loop that writes a tensor one row at a time copies all of it for each row, and takes "
    "minutes to build for a few thousand rows.",
    fix="Stacks the rows, and writes adjacent ones at once.",
)

_READ, _WRITE = torch.ops.aten.select.int, torch.ops.aten.select_scatter.default
_LEAST_WRITES = 32  # fewer build quickly, and are replayed one by one as in eager


def _place(node: Node) -> tuple[int, int] | None:
    """The axis and the row, counted from the front, of a read or a write of a fixed row."""
    if node.target not in (_READ, _WRITE) or node.kwargs:
        return None
    shape, (axis, row) = value_of(node.args[0]).shape, value_of(node.args[-2:])
    if not isinstance(row, int) or is_dynamic(shape[axis]):
        return None
    return axis % len(shape), row % int(shape[axis])


def _next_write(write: Node, axis: int) -> Node | None:
    """It continues the chain if nothing else needs more of the tensor than single rows."""
    places = {user: _place(user) for user in write.users}
    writes = [user for user in places if user.target is _WRITE]
    only_rows = all(p and p[0] == axis and user.args[0] is write for user, p in places.items())
    return writes[0] if only_rows and len(writes) == 1 else None


def _chains(graph: Graph) -> Iterator[tuple[int, list[Node]]]:
    seen: set[Node] = set()
    for first in graph.find_nodes(op="call_function", target=_WRITE):
        if first not in seen and (place := _place(first)):
            chain = [first]
            while write := _next_write(chain[-1], place[0]):
                chain.append(write)
            seen.update(chain)
            if len(chain) >= _LEAST_WRITES:
                yield place[0], chain


def _reads(graph: Graph) -> list[Node]:
    """A row is read from the tensor as it was before the loop, or from its latest write."""
    found = compilation.lowering().notes[__name__] = {}
    for axis, chain in _chains(graph):
        latest: dict[Any, Node] = {}
        for write in chain[:-1]:
            latest[_place(write)] = write
            for read in (user for user in write.users if user.target is _READ):
                found[read] = latest.get(_place(read)), chain[0], axis
    return list(found)


def _source(read: Node) -> Match:
    latest, first, axis = compilation.lowering().notes[__name__][read]
    if latest:
        return Match(latest.args[1], value_of(read).dtype)
    return Match(first.args[0], value_of(read).dtype, axis, read.args[2])


def _row(x: Tensor, dtype: torch.dtype, *place: int) -> Tensor:
    return x.select(*place) if place else x.to(dtype)


def _last_writes(graph: Graph) -> list[Node]:
    found = {chain[-1]: (axis, chain) for axis, chain in _chains(graph)}
    compilation.lowering().notes[__name__] = found
    return list(found)


def _rows(last: Node) -> Match:
    axis, chain = compilation.lowering().notes[__name__][last]
    return Match(chain[0].args[0], axis, {_place(write): write.args[1] for write in chain})


def _written(x: Tensor, axis: int, rows: dict[tuple[int, int], Tensor]) -> Tensor:
    for _, run in itertools.groupby(enumerate(sorted(rows)), lambda item: item[1][1] - item[0]):
        places = [place for _, place in run]
        stacked = torch.stack([rows[place].to(x.dtype) for place in places], axis)
        x = x.slice_scatter(stacked, axis, places[0][1], places[-1][1] + 1)
    return x


RULES = [
    Rule(_reads, _source, _row, Purpose.SPEED),
    Rule(_last_writes, _rows, _written, Purpose.SPEED),
]


def install(edits: Edits) -> None:
    rewrite(edits, route.NORMALIZE, *RULES)


def _running_totals(x: Tensor) -> Tensor:
    y = x.clone()
    for row in range(1, len(y)):
        y[row] += y[row - 1]
    return y


def _is_one_write(case: Case, compile: Compile) -> str | None:
    count = sum(node.target is _WRITE for node in lowered_nodes(case, compile))
    return f"the tensor is copied {count} times" if count > 1 else None


def cases() -> list[Case]:
    return [
        Case("a loop over rows", _running_totals, [(torch.ones(34, 2),)], inspect=_is_one_write)
    ]
