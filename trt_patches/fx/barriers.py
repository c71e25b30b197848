"""Steps that change no value, and that TensorRT's compiler does not see through."""

from __future__ import annotations

import torch
from torch import Tensor


def negated_twice(x: Tensor) -> Tensor:
    """It breaks up a pattern, and may still be fused into its neighbours' kernels."""
    return x.neg().neg()


def behind_a_gather(x: Tensor) -> Tensor:
    """No load, register or padding is shared across it. It picks the only entry of a new axis."""
    first = torch.arange(1, dtype=torch.int32, device=x.device)
    return x.reshape(1, *x.shape).index_select(0, first).reshape(x.shape)
