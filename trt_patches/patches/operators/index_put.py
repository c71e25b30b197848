"""aten.index_put, and through it index_add and index_fill"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.indexing import put, put_masked
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, bounds, known_equal, value_of
from trt_patches.network import MAX_RANK, Tensor
from trt_patches.network.duplicates import MAX_KEYS
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import change_decompositions

from .cumsum import can_scan

aten = torch.ops.aten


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


def most_indices(*indices: torch.Tensor) -> float:
    """The greatest number of positions that the broadcast indices can name."""
    axes = zip_longest(*(reversed(index.shape) for index in indices), fillvalue=1)
    return math.prod(max(bounds(size)[1] for size in sizes) for sizes in axes)


def _accepts(node: Node, settings: Any) -> bool:
    x, indices, values, accumulate = value_of(list(arguments(node).values()))
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == torch.bool and given[0].dim() > 0:
        behind = x.dim() - given[0].dim() - [i is None for i in indices].index(False)
        one_for_all = values.dim() <= behind or known_equal(values.shape[-1 - behind], 1)
        return one_for_all or can_scan(node, settings)
    # A mask beside other indices needs nonzero.
    if not given or any(index.dtype not in (torch.int32, torch.int64) for index in given):
        return False
    rank = x.dim() - len(given) + max(2, *(index.dim() for index in given))
    return x.dim() > 0 and rank <= MAX_RANK and not (accumulate and most_indices(*given) > MAX_KEYS)


def _index_fill(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """PyTorch's own decomposition fails on a tensor that is not contiguous."""
    if not isinstance(value, torch.Tensor):
        value = torch.scalar_tensor(value, dtype=x.dtype, device=x.device)
    rows = x if x.dim() else x.unsqueeze(0)
    key = [*[None] * (dim % rows.dim()), index.flatten()]
    filled: torch.Tensor = aten.index_put(rows, key, value.to(x.dtype))
    return filled if x.dim() else filled.squeeze(0)


def install(edits: Edits) -> None:
    register(edits, aten.index_put.default, index_put, _accepts)
    fills = (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
    change_decompositions(edits, dict.fromkeys(fills, lambda stock: _index_fill))
