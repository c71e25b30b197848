"""Recovers in-place writes from the out-of-place operators that functionalization made of them.

`cache[layer][:, position] = key` becomes a select, an index_put and a select_scatter, which
together yield a whole new cache. Read back as one small write, it can be replayed at the cost of
the update.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import arguments, known_equal, value_of

aten = torch.ops.aten
_RESHAPES = set(overloads("view _reshape_copy reshape unsqueeze squeeze.dim squeeze.dims"))
_SCATTERED_VIEW = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


@dataclass(frozen=True)
class View:
    op: Any
    args: tuple[Any, ...]
    before: torch.Tensor = field(compare=False)  # example values
    after: torch.Tensor = field(compare=False)


@dataclass(frozen=True)
class Write:
    """`op(view, *args)`, where `view` is the written tensor seen through `path`."""

    path: tuple[View, ...]
    op: Any
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Version:
    """A node's value is the target after `writes`, seen through `path`."""

    path: tuple[View, ...] = ()
    writes: tuple[Write, ...] = ()

    def write(self, op: Any, *args: Any) -> Version:
        overwritten = op is aten.copy_.default and not self.path
        return replace(
            self, writes=(*(() if overwritten else self.writes), Write(self.path, op, args))
        )


def writes_between(target: Node, final: Node) -> tuple[Write, ...]:
    """In-place operations that turn `target` into `final`: at worst, one copy."""
    known = {target: Version()}
    node = target
    while node is not final and node.op != "output" and not value_of(target).is_complex():
        node = node.next
        base = node.args[0] if node.op == "call_function" and node.args else None
        if isinstance(base, Node) and base in known and (found := _extend(known, node, base)):
            known[node] = found
    version = known.get(final)
    if version is None or version.path:
        version = Version().write(aten.copy_.default, final)
    return version.writes


def _extend(known: dict[Node, Version], node: Node, base: Node) -> Version | None:
    version, op = known[base], node.target
    if op is aten.alias.default:
        return version
    if op in _RESHAPES or op in (aten.permute.default, *_SCATTERED_VIEW.values()):
        args = tuple(arguments(node).values())[1:]
        return _viewed(version, View(op, args, value_of(base), value_of(node)))
    if op is aten.copy.default:
        return version.write(aten.copy_.default, node.args[1])
    if op is aten.index_put.default:
        _, indices, values, accumulate = arguments(node).values()
        given = value_of([index for index in indices if index is not None])
        if any(index.dtype not in (torch.int32, torch.int64) for index in given):
            return None  # replaying a mask would wait for the GPU to count it
        return version.write(aten.index_put_.default, tuple(indices), values, accumulate)
    if op is aten.index_copy.default and value_of(node).dim() and value_of(node.args[3]).dim():
        _, dim, index, source = arguments(node).values()
        gap = (None,) * (dim % value_of(node).dim())
        return (
            version.write(aten.index_put_.default, (*gap, index), source, False)
            if value_of(index).dim()
            else None
        )
    if op in _SCATTERED_VIEW:
        _, source, *where = arguments(node).values()
        view = View(_SCATTERED_VIEW[op], tuple(where), value_of(base), value_of(source))
        part = _viewed(version, view)
        inner = known.get(source)
        if inner is None or not _continues(part, inner):
            inner = part.write(aten.copy_.default, source)
        return replace(version, writes=inner.writes)
    return None


def _viewed(version: Version, view: View) -> Version:
    if view.op in (*_RESHAPES, aten.slice.Tensor) and known_equal(
        view.before.shape, view.after.shape
    ):
        return version
    if version.path and _undoes(version.path[-1], view):
        return replace(version, path=version.path[:-1])
    return replace(version, path=(*version.path, view))


def _undoes(first: View, second: View) -> bool:
    if first.op is second.op is aten.permute.default:
        order = [first.args[0][axis] % len(first.args[0]) for axis in second.args[0]]
        return order == sorted(order)
    both_reshape = first.op in _RESHAPES and second.op in _RESHAPES
    return both_reshape and known_equal(first.before.shape, second.after.shape)


def _continues(part: Version, later: Version) -> bool:
    """Whether `later` is `part` with more writes, all of them inside it."""
    count = len(part.writes)
    inside = all(write.path[: len(part.path)] == part.path for write in later.writes[count:])
    return later.path == part.path and later.writes[:count] == part.writes and inside
