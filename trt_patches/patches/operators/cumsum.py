"""aten.cumsum"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import example_size, tensors_of
from trt_patches.network import Tensor, accumulator
from trt_patches.network.scan import running_sum
from trt_patches.patching.edits import Edits


def cumsum(call: Call, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if call.dtype != torch.uint8:  # which wraps around at the end just as well
        x = x.cast(call.dtype)
    if not x.rank:
        return x
    return running_sum(x.cast(accumulator(call.dtype)), dim % x.rank, _is_fanned_out(call.node))


def _is_fanned_out(node: Node) -> bool:
    """Whether anything that is computed from the node is larger than it."""
    size = max(map(example_size, tensors_of(node)))
    seen, waiting = {node}, [node]
    while waiting:
        for user in waiting.pop().users.keys() - seen:
            if user.op != "output" and any(example_size(t) > size for t in tensors_of(user)):
                return True
            seen.add(user)
            waiting.append(user)
    return False


def can_scan(node: Node, settings: Any) -> bool:
    """Torch-TensorRT keeps scans out of refittable engines on TensorRT-RTX before 1.7."""
    refittable = not getattr(settings, "immutable_weights", True)
    return not (refittable and upstream.is_rtx() and not upstream.tensorrt_at_least("1.7"))


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.cumsum.default, cumsum, can_scan)
