"""prims.broadcast_in_dim, which some of PyTorch's decompositions use, with dynamic sizes"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.network import Size, Tensor
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="With dynamic shapes `broadcast_in_dim` runs in PyTorch, which splits the engine.",
    fix="Converts it to a reshape and a broadcast.",
)


def broadcast_in_dim(
    call: Call, a: Tensor, shape: Sequence[Size], broadcast_dimensions: Sequence[int]
) -> Tensor:
    own = dict(zip(broadcast_dimensions, a.shape, strict=True))
    return a.reshape([own.get(axis, 1) for axis in range(len(shape))]).broadcast_to(shape)


def install(edits: Edits) -> None:
    register(
        edits,
        torch.ops.prims.broadcast_in_dim.default,
        broadcast_in_dim,
        takes=lambda node: is_dynamic(value_of(node).shape),
        any_volume=True,
    )


def cases() -> list[Case]:
    return [
        Case(
            "a variance that keeps its axis", lambda x: x - x.var(1, keepdim=True), rows(), length()
        )
    ]
