"""aten.index with several integer indices, which `x[i, j] += v` reads before it writes"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from trt_patches.conversion.indexing import get
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import tensors_of
from trt_patches.network import Tensor
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="With several index tensors, a negative index reads the wrong element.",
    fix="Makes each index non-negative before combining them.",
)


def index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return get(x, {axis: index for axis, index in enumerate(indices) if index is not None})


def _several_integers(node: Node) -> bool:
    given = tensors_of(node.args[1])
    return len(given) > 1 and all(index.dtype in (torch.int32, torch.int64) for index in given)


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.index.Tensor, index, takes=_several_integers)


def cases() -> list[Case]:
    return [
        Case(
            "x[i, j], negative j",
            lambda x, i, j: x[i, j],
            [(torch.randn(3, 4), torch.tensor([1, 2]), torch.tensor([-1, 0]))],
        )
    ]
