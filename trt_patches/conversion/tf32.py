"""Products with float32 precision, from kernels that have only TF32 precision.

Each operand is split into a head, which TF32 represents exactly, and a rest. The parts are
concatenated along the reduction axis, so that one product computes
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
    """Splits an operand for an exact product.

    An infinity goes only into the first head, since it would otherwise be multiplied by a rest of
    0.
    """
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
