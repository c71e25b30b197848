"""aten.repeat"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, same
from trt_patches.patching.edits import Edits


def repeat(call: Call, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x = x.with_rank(len(repeats))
    for dim, count in enumerate(repeats):
        if same(count, 1):
            continue
        before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        if same(size, 1):
            x = x.broadcast_to((*before, count, *after))
        else:
            block = x.flatten(dim).unsqueeze(dim) if after else x.unsqueeze(dim)
            copies = block.broadcast_to((*before, count, block.shape[-1]))
            x = copies.reshape((*before, count * size, *after))
    return x


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.repeat.default, repeat)
