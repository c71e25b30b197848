"""The operators that assignments become, other than index_put."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.indexing import cannot_accumulate, pick, put, spread
from trt_patches.conversion.limits import cannot_scan
from trt_patches.conversion.register import Call, register
from trt_patches.conversion.slicing import extent
from trt_patches.fx.nodes import value_of
from trt_patches.network import (
    Dim,
    Size,
    Tensor,
    broadcast_shapes,
    concat,
    full,
    highest,
    iota,
    maximum,
    minimum,
    put_along,
    same,
    where,
)
from trt_patches.network.duplicates import MAX_KEYS
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions
from trt_patches.upstream import aliasing

PATCH = Patch(
    fault="Slice, select, masked and scalar assignment fail with dynamic sizes or steps, and "
    "from 2.14 an out-of-place cache write changes the caller's tensor.",
    fix="Adds converters for `slice_scatter`, `select_scatter`, `index_copy`, `scatter`, "
    "`scatter_add`, `masked_scatter`, `copy` and `empty`.",
    symptoms=("array is too big",),
    reports=(
        "https://github.com/pytorch/TensorRT/pull/4512",
        "https://github.com/pytorch/TensorRT/pull/4455",
    ),
)

aten = torch.ops.aten


def slice_scatter(
    call: Call,
    x: Tensor,
    src: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Tensor:
    dim %= x.rank
    size, src = x.shape[dim], src.cast(x.dtype)
    first, length = extent(size, start, end, step)
    if highest(length) == 0:
        return x
    if same(step, 1) or highest(length) == 1:
        stop = first + length
        joined = concat([x.window(dim, 0, first), src, x.window(dim, stop, size - stop)], dim)
        return joined.reshape(x.shape)
    offset = iota(call.net, size) - first
    number = offset // step
    written = (offset % step).equals(0) & (number > -1) & (number < length)
    return where(written.along(dim, x.rank), pick(src, dim, number), x)


def select_scatter(call: Call, x: Tensor, src: Tensor, dim: int, index: Size) -> Tensor:
    dim %= x.rank
    position = index + minimum(maximum(-index, 0), 1) * x.shape[dim]
    return slice_scatter(call, x, src.unsqueeze(dim), dim, position, position + 1)


def index_copy(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    rows = x.with_rank(max(x.rank, 1))
    return put(rows, {dim % rows.rank: index.flatten()}, source, False).reshape(x.shape)


def scatter(call: Call, x: Tensor, dim: int, index: Tensor, src: Tensor | float | Dim) -> Tensor:
    if any(highest(size) == 0 for size in index.shape):
        return x
    rows, index, values = _scatter_operands(call, x, index, src)
    return put_along(rows, dim % rows.rank, index, values).reshape(x.shape)


def scatter_add(call: Call, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    if any(highest(size) == 0 for size in index.shape):
        return x
    rows, index, values = _scatter_operands(call, x, index, src)
    indices = {
        axis: iota(call.net, n).along(axis, index.rank) for axis, n in enumerate(index.shape)
    }
    return put(rows, indices | {dim % rows.rank: index}, values, True).reshape(x.shape)


def _scatter_operands(
    call: Call, x: Tensor, index: Tensor, src: Tensor | float | Dim
) -> tuple[Tensor, Tensor, Tensor]:
    """Scalars get one axis, and the source is cut to the shape of the index."""
    rank = max(x.rank, 1)
    x, index = x.with_rank(rank), index.with_rank(rank)
    if not isinstance(src, Tensor):
        return x, index, full(call.net, index.shape, src, x.dtype)
    src = src.with_rank(rank).cast(x.dtype)
    for axis, size in enumerate(index.shape):
        src = src.window(axis, 0, size)
    return x, index, src


def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    if any(highest(size) == 0 for size in shape):
        return x.broadcast_to(shape)
    return where(mask, spread(source.flatten(), 0, mask.broadcast_to(shape)), x)


def copy(call: Call, x: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    return src.cast(x.dtype).broadcast_to(x.shape)


def empty(call: Call, size: Sequence[Size], **options: Any) -> Tensor:
    return full(call.net, size, 0, call.dtype)


def _float_symbol(node: Node, settings: Any) -> str | None:
    symbolic = isinstance(value_of(node.args[3]), torch.SymFloat)
    return "its value is a float that is known only at run time" if symbolic else None


def _too_many(node: Node, settings: Any) -> str | None:
    x, _, index, _ = value_of(node.args)
    return cannot_accumulate(x, dict.fromkeys(range(max(x.dim(), 1)), index))


def _unroll_large_static(stock: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """The upstream decomposition is a loop along the axis: right for static shapes of any size."""

    def decompose(x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> Any:
        static = all(isinstance(n, int) for n in (*x.shape, *index.shape, *src.shape))
        large = static and index.numel() > MAX_KEYS and index.shape == src.shape
        return (
            stock(x, dim, index, src)
            if stock and large and index.shape[dim] <= 64
            else NotImplemented
        )

    return decompose


def _any_layout(size: Sequence[int], layout_hint: Sequence[int], **options: Any) -> torch.Tensor:
    """The upstream decompositions lose the dtype or the device."""
    return aten.empty.memory_format(size, **options)  # type: ignore[no-any-return]


def install(edits: Edits) -> None:
    register(
        edits, aten.slice_scatter.default, slice_scatter, stock=aliasing.allowed, any_volume=True
    )
    register(edits, aten.index_copy.default, index_copy, stock=aliasing.allowed)
    register(edits, aten.select_scatter.default, select_scatter, any_volume=True)
    register(edits, aten.scatter.src, scatter)
    register(edits, aten.scatter.value, scatter, _float_symbol)
    register(edits, aten.scatter_add.default, scatter_add, _too_many)
    register(edits, aten.masked_scatter.default, masked_scatter, cannot_scan)
    register(edits, aten.copy.default, copy, any_volume=True)
    register(edits, aten.empty.memory_format, empty, any_volume=True)
    whole = (aten.slice_scatter, aten.select_scatter, aten.masked_scatter, aten.index_copy)
    changes: dict[Any, Callable[[Any], Any]] = {op.default: lambda stock: None for op in whole}
    changes[aten.scatter_add.default] = _unroll_large_static
    changes[aten.empty_permuted.default] = lambda stock: _any_layout
    changes[aten.empty_strided.default] = lambda stock: _any_layout
    change_decompositions(edits, changes)
    if upstream.has("rewrite_slice_scatter"):  # it counts a negative start from the front
        edits.intercept(upstream.hook("rewrite_slice_scatter"), lambda inner, graph, *_: graph)


def _interleave(x: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    y[:, ::2], y[:, 1::2] = -x[:, 1::2], x[:, ::2]
    return y


def cases() -> list[Case]:
    return [Case("x[:, ::2] = y, dynamic", _interleave, rows(), length())]
