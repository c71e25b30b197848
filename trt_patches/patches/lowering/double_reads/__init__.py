"""Keeps a reduction's kernel from taking two elements of a tensor for one.

With static sizes, TensorRT's compiler loads a tensor once for all the reads in such a kernel that
start at the same offset, whatever their strides, broadcasts and concatenations. It does not share
loads behind a gather, and one that picks the only entry of an axis moves no data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.emit import emit, reshaped, sizes_of
from trt_patches.fx.nodes import value_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

from .clashes import clashes

PATCH = Patch(
    fault="With static sizes, a sum, softmax or norm is wrong if its operand reads one tensor in "
    "two ways, as do `x * x[:, :1]`, a rotary embedding, and a softmax over a few classes.",
    fix="Puts a gather that moves nothing before the reduction.",
)

aten = torch.ops.aten


def _shield(node: Node) -> None:
    users, sizes = list(node.users), sizes_of(node)
    with node.graph.inserting_before(node.next):
        device = value_of(node).device
        first = emit(node, aten.arange.start_step, 0, 1, dtype=torch.int32, device=device)
        picked = emit(node, aten.index_select.default, reshaped(node, 1, *sizes), 0, first)
        same = reshaped(picked, *sizes)
    for user in users:
        user.replace_input_with(node, same)


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    gm = inner(gm, *args, **kwargs)
    if found := clashes(gm.graph):
        journal.note(__name__)
        for node in found:
            _shield(node)
        gm.recompile()
    return gm


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("post_lowering"), _lower)


def cases() -> list[Case]:
    def similarity(x: torch.Tensor) -> torch.Tensor:
        return (x * x[:, :1]).sum(-1)

    soft = torch.randn(64, 3) * 4, torch.rand(64, 3)
    return [
        Case("likeness to the first token", similarity, [(torch.randn(4, 7, 33),)], needs_gpu=True),
        Case("cross entropy of three classes", F.cross_entropy, [soft], needs_gpu=True),
    ]
