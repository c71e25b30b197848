"""aten.div in float16, which TensorRT-RTX before 1.6 does by way of a float16 reciprocal"""

from __future__ import annotations

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import tensors_of
from trt_patches.network import Tensor
from trt_patches.patching.edits import Edits


def divide(call: Call, x: Tensor, divisor: Tensor) -> Tensor:
    return x.cast(torch.float32) / divisor.cast(torch.float32)


def _is_safe(node: Node) -> bool:
    return [tensor.dtype for tensor in tensors_of(node.args)] != [torch.float16] * 2


def install(edits: Edits) -> None:
    if upstream.is_rtx() and not upstream.tensorrt_at_least("1.6"):
        target = torch.ops.aten.div.Tensor
        register(edits, target, divide, lambda node, _: not _is_safe(node), stock=_is_safe)
