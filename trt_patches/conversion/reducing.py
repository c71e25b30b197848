"""The axes of a reduction, by PyTorch's rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from trt_patches.network import Tensor, where

Dims = int | Sequence[int] | None


def axes_of(x: Tensor, dim: Dims) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim
    return sorted(axis % x.rank for axis in named or range(x.rank)) if x.rank else []


def dropped(x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    return x if keepdim else x.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


def keeping_nans(how: Callable[..., Tensor], x: Tensor, *axes: int) -> Tensor:
    """A maximum or minimum that propagates NaN, which TensorRT's own reduction ignores."""
    has_nan = x.unary("ISNAN").cast(x.dtype).max(*axes)
    return where(has_nan.equals(0), how(x, *axes), math.nan)
