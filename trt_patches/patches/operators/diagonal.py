"""aten.diagonal with dynamic sizes, which `einsum` with a repeated letter needs too"""

from __future__ import annotations

import torch

from trt_patches.conversion.indexing import get
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.network import Tensor, iota, maximum, minimum
from trt_patches.patching.case import Case, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="With dynamic shapes `diagonal` runs in PyTorch, which splits the engine.",
    fix="Converts it to indexing on both axes.",
)


def diagonal(call: Call, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.move([dim1 % x.rank, dim2 % x.rank], x.rank - 2)
    down, across = max(-offset, 0), max(offset, 0)
    steps = iota(call.net, maximum(minimum(x.shape[-2] - down, x.shape[-1] - across), 0))
    return get(x, {x.rank - 2: steps + down, x.rank - 1: steps + across})


def install(edits: Edits) -> None:
    target = torch.ops.aten.diagonal.default
    register(edits, target, diagonal, takes=lambda node: is_dynamic(value_of(node.args[0]).shape))


def cases() -> list[Case]:
    return [Case("a diagonal, dynamic", lambda x: x.diagonal(1) * 2, grids(), batch_and_length())]
