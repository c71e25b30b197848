"""aten.repeat"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, product, same
from trt_patches.patching.case import Case, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions

PATCH = Patch(
    fault="Dynamic repeat counts crash, and through 2.13 so do more than four axes.",
    fix="Converts `repeat` to a broadcast and a reshape.",
    symptoms=("set_shape(): incompatible function arguments",),
    reports=("https://github.com/pytorch/TensorRT/issues/3974",),
)


def repeat(call: Call, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    x = x.with_rank(len(repeats))
    for dim, count in enumerate(repeats):
        if same(count, 1):
            continue
        before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        if same(size, 1):
            x = x.broadcast_to((*before, count, *after))
        else:  # on three axes, whatever the rank
            block = x.reshape((product(before), 1, product((size, *after))))
            copies = block.broadcast_to((block.shape[0], count, block.shape[2]))
            x = copies.reshape((*before, count * size, *after))
    return x


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.repeat.default, repeat)
    # PyTorch's decomposition doubles the number of axes.
    change_decompositions(edits, {torch.ops.aten.repeat.default: lambda stock: None})


def cases() -> list[Case]:
    return [
        Case(
            "repeat, dynamic count",
            lambda x: x.repeat(2, 1, x.shape[0], 3),
            grids(),
            batch_and_length(),
        ),
        Case("repeat of five axes", lambda x: x[None, None].repeat(2, 2, 2, 2, 2) * 2, grids()[:1]),
    ]
