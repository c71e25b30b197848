"""aten._softmax of a vector or a scalar"""

from __future__ import annotations

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import value_of
from trt_patches.network import Tensor
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="The softmax of a vector or a scalar fails the build.",
    fix="Gives it a second axis.",
    symptoms=("at least 2 dimensions are required for input",),
)


def softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x.cast(call.dtype).with_rank(2).softmax().reshape(x.shape)


def install(edits: Edits) -> None:
    target = torch.ops.aten._softmax.default
    register(edits, target, softmax, takes=lambda node: value_of(node).dim() < 2)


def cases() -> list[Case]:
    return [Case("softmax of a vector", lambda x: x.softmax(0), [(torch.randn(5),)])]
