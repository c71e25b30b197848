"""aten.index_put, and through it index_add and index_fill"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.indexing import (
    aligned_sizes,
    cannot_accumulate,
    put,
    put_masked,
    slow_to_accumulate,
)
from trt_patches.conversion.limits import MAX_VOLUME, cannot_scan, largest_size, largest_volume
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, known_equal, value_of
from trt_patches.network import MAX_RANK, Tensor
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions
from trt_patches.pipeline.placement import may_choose

PATCH = Patch(
    fault="Broadcast values and gaps between indices give wrong values or crash; masks and "
    "`accumulate` fall back, crash or lose repeated indices; a dynamic engine drops "
    "writes when the indices outnumber the rows.",
    fix="Scatters whole rows, selects by mask, and adds repeated indices up first.",
    reports=(
        "https://github.com/pytorch/TensorRT/pull/4143",
        "https://github.com/pytorch/TensorRT/issues/4621",
    ),
)

aten = torch.ops.aten
_INDEX_TYPES = (torch.int32, torch.int64)


def index_put(
    call: Call,
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    axis, first = next(iter(given.items()))
    if first.dtype == torch.bool:
        return put_masked(x, axis, first, values, accumulate)
    return put(x, given, values, accumulate)


def _declines(node: Node, settings: Any) -> str | None:
    x, indices, values, accumulate = value_of(list(arguments(node).values()))
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or not x.dim():
        return "it indexes no axis"
    axis, first = next(iter(given.items()))
    if len(given) == 1 and first.dtype == torch.bool and first.dim() > 0:
        behind = x.dim() - first.dim() - axis
        one_for_all = values.dim() <= behind or known_equal(values.shape[-1 - behind], 1)
        return None if one_for_all else cannot_scan(node, settings)
    if any(index.dtype not in _INDEX_TYPES for index in given.values()):
        return "a mask beside other indices needs nonzero"
    shape = [max(map(largest_size, sizes)) for sizes in aligned_sizes(given.values())]
    free = [size for axis, size in enumerate(x.shape) if axis not in given]
    if len(free) + max(2, len(shape)) > MAX_RANK:
        return f"its updates have more than {MAX_RANK} axes"
    if math.prod(shape) * largest_volume(free) > MAX_VOLUME:
        return "the positions of its updates could exceed int32"
    if not accumulate:
        return None
    slow = slow_to_accumulate(x, given) if may_choose(settings) else None
    return cannot_accumulate(x, given) or slow


def _suits_the_plugin(node: Node) -> bool:
    """Upstream's ScatterAdd plugin calls PyTorch, but takes only floats.

    It also ignores gaps between indices.
    """
    x, indices, _, accumulate = value_of(list(arguments(node).values()))
    plain = all(index is not None and index.dtype in _INDEX_TYPES for index in indices)
    suits = accumulate and plain and x.is_floating_point()
    return bool(suits and upstream.has("plugin_is_loaded") and upstream.hook("plugin_is_loaded")())


def _index_fill(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """PyTorch's own decomposition fails on a tensor that is not contiguous."""
    if not isinstance(value, torch.Tensor):
        value = torch.scalar_tensor(value, dtype=x.dtype, device=x.device)
    rows = x if x.dim() else x.unsqueeze(0)
    key = [*[None] * (dim % rows.dim()), index.flatten()]
    filled: torch.Tensor = aten.index_put(rows, key, value.to(x.dtype))
    return filled if x.dim() else filled.squeeze(0)


def install(edits: Edits) -> None:
    register(edits, aten.index_put.default, index_put, _declines, stock=_suits_the_plugin)
    fills = (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
    change_decompositions(edits, dict.fromkeys(fills, lambda stock: _index_fill))


def _assign_columns(x: torch.Tensor, columns: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    y = x.clone()
    y[:, columns] = values
    return y


def _assign_masked(x: torch.Tensor) -> torch.Tensor:
    y = x * 2
    y[x > 0] = 0.5
    return y


def cases() -> list[Case]:
    return [
        Case(
            "x[:, i] = row",
            _assign_columns,
            [(torch.randn(2, 4), torch.tensor([0, 1]), torch.randn(2))],
        ),
        Case("x[mask] = number", _assign_masked, rows(), length()),
        Case(
            "index_add with repeats",
            lambda x, i, v: x.index_add(0, i, v),
            [(torch.randn(5, 4), torch.tensor([0, 3, 0]), torch.randn(3, 4))],
        ),
    ]
