"""aten.as_strided of a tensor that fills its memory, in any order of axes"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import known_equal, value_of
from trt_patches.network import Size, Tensor, iota, position_type, scalar, take
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import hint_of

PATCH = Patch(
    fault="It reads a permuted tensor as if that were contiguous, which is silently wrong. With "
    "dynamic shapes it runs in PyTorch, on a contiguous copy, which is wrong in the same way.",
    fix="Puts the axes in the order of memory, and gathers.",
)


def as_strided(
    call: Call,
    x: Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> Tensor:
    memory = x.permute(_memory_order(value_of(call.node.args[0]))).flatten()
    dtype = position_type(memory.shape[0])
    places = scalar(call.net, storage_offset if storage_offset is not None else 0, dtype)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        places = places + iota(call.net, count).cast(dtype).along(axis, len(size)) * step
    return take(memory, 0, places)


def _memory_order(x: torch.Tensor) -> list[int]:
    steps = [step if isinstance(step, int) else hint_of(step) or 0 for step in x.stride()]
    return sorted(range(x.dim()), key=lambda axis: -steps[axis])


def _is_dense(node: Node) -> bool:
    x = value_of(node.args[0])
    step: Any = 1
    for axis in reversed(_memory_order(x)):
        if not (known_equal(x.shape[axis], 1) or known_equal(x.stride(axis), step)):
            return False
        step = step * x.shape[axis]
    return known_equal(x.storage_offset(), 0) and not any(
        known_equal(n, 0) for n in value_of(node).shape
    )


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.as_strided.default, as_strided, takes=_is_dense)


def cases() -> list[Case]:
    return [
        Case(
            "as_strided of a transpose", lambda x: (x * 2).T.as_strided((3, 2), (1, 3)), rows()[:1]
        )
    ]
