"""Products with the digits of float32, from kernels that keep only those of TF32.

Each factor is cut into a head, which TF32 holds exactly, and a rest. Laid side by side along the
axis that is summed over, the parts make one product add up
`head * head + head * rest + rest * whole`.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.network import Tensor, concat, where


def must_avoid_tf32(settings: Any) -> bool:
    return bool(settings.disable_tf32) and upstream.always_takes_tf32()


def parts_of(x: Tensor, is_left: bool) -> list[Tensor]:
    """An infinity is all in the first head, or it would meet a rest of 0."""
    head = x.cast(torch.bfloat16).cast(torch.float32)
    is_finite = head.unary("ABS") < math.inf
    rest = where(is_finite, x - head, 0)
    return (
        [head, where(is_finite, head, 0), rest] if is_left else [head, rest, where(is_finite, x, 0)]
    )


def parts_of_weights(x: torch.Tensor, is_left: bool) -> list[torch.Tensor]:
    head = x.bfloat16().float()
    is_finite = head.isfinite()
    rest = (x - head).where(is_finite, 0)
    return (
        [head, head.where(is_finite, 0), rest] if is_left else [head, rest, x.where(is_finite, 0)]
    )


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    return concat(parts_of(a, True), a.rank - 1) @ concat(parts_of(b, False), b.rank - 2)
