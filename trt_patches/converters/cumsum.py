"""aten.cumsum"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from .. import upstream
from ..edits import Edits
from ..network import Tensor, accumulator
from ..network.scan import running_sum
from .register import Call, register


def cumsum(call: Call, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if call.dtype != torch.uint8:  # which wraps around at the end just as well
        x = x.cast(call.dtype)
    return running_sum(x.cast(accumulator(call.dtype)), dim % x.rank) if x.rank else x


def can_scan(node: Node, settings: Any) -> bool:
    """Torch-TensorRT keeps scans out of refittable engines on TensorRT-RTX before 1.7."""
    refittable = not getattr(settings, "immutable_weights", True)
    return not (refittable and upstream.is_rtx() and not upstream.tensorrt_at_least("1.7"))


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.cumsum.default, cumsum, can_scan)
