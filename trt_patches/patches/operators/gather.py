"""aten.gather"""

from __future__ import annotations

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.network import Tensor, highest
from trt_patches.patching.edits import Edits


def gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if any(highest(size) == 0 for size in index.shape):
        return call.net.full(index.shape, 0, x.dtype)
    x = x.with_rank(max(x.rank, 1))
    return x.take_along(dim % x.rank, index.with_rank(x.rank)).reshape(index.shape)


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.gather.default, gather)
