"""aten._log_softmax, and through it cross entropy"""

from __future__ import annotations

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.network import Tensor, highest
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions

PATCH = Patch(
    fault="`log_softmax` is computed as the logarithm of a softmax, which underflows: a logit 17 "
    "below the largest gives -inf in float16, and one 104 below in float32.",
    fix="Subtracts the maximum and the logarithm of the sum of exponentials, in float32.",
)


def log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if any(highest(size) == 0 for size in x.shape):
        return x
    rows = x.cast(torch.float32).with_rank(max(x.rank, 1))
    shifted = rows - rows.max(dim % rows.rank)
    return (shifted - shifted.unary("EXP").sum(dim % rows.rank).unary("LOG")).reshape(x.shape)


def install(edits: Edits) -> None:
    target = torch.ops.aten._log_softmax.default
    change_decompositions(edits, {target: lambda stock: None})
    register(edits, target, log_softmax)


def cases() -> list[Case]:
    logits = torch.tensor([[0.0, -30, -200]])
    return [Case("log_softmax of distant logits", lambda x: x.log_softmax(1), [(logits,)])]
