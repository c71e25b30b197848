"""aten.expand"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, same
from trt_patches.patching.edits import Edits


def expand(call: Call, x: Tensor, size: Sequence[Size], implicit: bool = False) -> Tensor:
    x = x.with_rank(len(size))
    return x.broadcast_to(
        [old if same(new, -1) else new for old, new in zip(x.shape, size, strict=True)]
    )


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.expand.default, expand)
