"""Steps that change no value, and that TensorRT's compiler does not see through."""

from __future__ import annotations

import torch
from torch import Tensor

from .nodes import is_dynamic

_MOST_AXES = 8  # of a tensor in an engine


def negated_twice(x: Tensor) -> Tensor:
    """It breaks up a pattern, and may still be fused into its neighbours' kernels."""
    return x.neg().neg()


def behind_a_selection(x: Tensor) -> Tensor:
    """No product's kernel can hold it.

    It names no NaN as a constant, since that could reach the padding of the next product.
    """
    return torch.where(x.isnan(), -x, x)


def behind_a_gather(x: Tensor) -> Tensor:
    """No load, register or padding is shared across it. It picks the only entry of a new axis."""
    if x.dim() >= _MOST_AXES:
        return behind_a_gather(x.flatten(0, 1)).reshape(x.shape)
    first = torch.arange(1, dtype=torch.int32, device=x.device)
    if is_dynamic(x.shape) or not x.numel():  # upstream's reshape misreads a size of 0
        return x.unsqueeze(0).index_select(0, first).squeeze(0)
    return x.reshape(1, *x.shape).index_select(0, first).reshape(x.shape)


def behind_a_scatter(x: Tensor) -> Tensor:
    """It is stored in memory, so no later kernel computes it again. It is written over itself."""
    if x.dim() >= _MOST_AXES - 1:  # the scatter needs two more
        return behind_a_scatter(x.flatten(0, 1)).reshape(x.shape)
    first, row = torch.arange(1, dtype=torch.int32, device=x.device), x.unsqueeze(0)
    return row.index_put((first,), row).squeeze(0)
