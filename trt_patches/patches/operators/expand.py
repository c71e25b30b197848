"""aten.expand"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.export import Dim

from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, same
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="A size that is 1 only at run time is not broadcast.",
    fix="Chooses the stride at run time.",
    last="2.14",
    symptoms=("infer_shapes error code: -1",),
)


def expand(call: Call, x: Tensor, size: Sequence[Size], implicit: bool = False) -> Tensor:
    x = x.with_rank(len(size))
    return x.broadcast_to(
        [old if same(new, -1) else new for old, new in zip(x.shape, size, strict=True)]
    )


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.expand.default, expand, any_volume=True)


def cases() -> list[Case]:
    return [
        Case(
            "expand of a run-time 1",
            lambda x, y: x[::2].expand(y[::3].shape[0], 4) * 2,
            [(torch.randn(n, 4), torch.randn(9)) for n in (6, 2)],
            ({0: Dim.DYNAMIC},) * 2,
        )
    ]
