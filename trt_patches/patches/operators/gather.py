"""aten.gather"""

from __future__ import annotations

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.network import Tensor, full, highest, take_along
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="With dynamic shapes `gather` runs in PyTorch, which splits the engine.",
    fix="Uses the gather layer for any shape.",
    last="2.14",
    reports=("https://github.com/pytorch/TensorRT/pull/4704",),
)


def gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if any(highest(size) == 0 for size in index.shape):
        return full(call.net, index.shape, 0, x.dtype)
    x = x.with_rank(max(x.rank, 1))
    return take_along(x, dim % x.rank, index.with_rank(x.rank)).reshape(index.shape)


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.gather.default, gather)


def cases() -> list[Case]:
    return [Case("gather, dynamic", lambda x: x.gather(1, (x > 0).long()) * 2, rows(), length())]
