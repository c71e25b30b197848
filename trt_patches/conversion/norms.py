"""What layer norm and group norm share."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trt_patches.network import Size, Tensor, full, highest, product
from trt_patches.network.normalization import normalize

# Beyond this, TensorRT-RTX picks a float16 kernel that overflows or crashes.
_WIDEST_HALF = 16384


def normalized(
    x: Tensor,
    dims: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[Size],
    eps: float,
) -> Tensor:
    """The normalization layer, with casts only where types demand them. `shape` is a weight's."""
    given = [part for part in (weight, bias) if part is not None]
    too_wide = (
        x.dtype == torch.float16 and highest(product(x.shape[d] for d in dims)) > _WIDEST_HALF
    )
    if too_wide or needs_casts(x, given):
        x = x.cast(torch.float32)
    shape = given[0].shape if given else shape
    scale, shift = (
        (full(x.net, shape, neutral, x.dtype) if part is None else part.cast(x.dtype))
        for part, neutral in ((weight, 1), (bias, 0))
    )
    return normalize(x, dims, scale.with_rank(x.rank), shift.with_rank(x.rank), eps)


def needs_casts(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    return any(part.dtype != x.dtype for part in parameters)


def statistics(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation."""
    mean = x.mean(*dims)
    centred = x - mean
    return mean, ((centred * centred).mean(*dims) + eps).rsqrt()
