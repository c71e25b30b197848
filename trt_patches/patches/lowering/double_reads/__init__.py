"""Keeps a reduction's kernel from confusing two different reads of one tensor.

With static sizes, TensorRT's compiler loads a tensor once for all the reads in such a kernel that
start at the same offset, whatever their strides, broadcasts and concatenations. It does not share
loads across a gather, and a gather that picks the only entry of an axis moves no data.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from trt_patches.fx.barriers import behind_a_gather
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, rewrite, route

from . import residuals
from .clashes import clashes

PATCH = Patch(
    fault="With static sizes, a sum, softmax or norm is wrong if its operand reads one tensor in "
    "two ways, as do `x * x[:, :1]`, a rotary embedding, and a softmax over a few classes. So is "
    "`y + linear(y)` for a single row.",
    fix="Inserts a gather that moves no data before the reduction or the product.",
)


RULE = Rule(clashes, Match, behind_a_gather, Purpose.GUARD)


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)
    rewrite(edits, route.GUARD_LOWERED, residuals.RULE)


def cases() -> list[Case]:
    def similarity(x: torch.Tensor) -> torch.Tensor:
        return (x * x[:, :1]).sum(-1)

    soft = torch.randn(64, 3) * 4, torch.rand(64, 3)
    return [
        Case("likeness to the first token", similarity, [(torch.randn(4, 7, 33),)], needs_gpu=True),
        Case("cross entropy of three classes", F.cross_entropy, [soft], needs_gpu=True),
    ]
