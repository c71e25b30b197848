"""aten.cat with `torch.tensor([])` among its parts, which is how a growing cache starts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import known_equal, tensors_of
from trt_patches.network import Tensor, concat
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="An empty input to `cat`, such as a growing KV cache at its first step, splits the "
    "engine.",
    fix="Leaves the empty input out.",
    last="2.14",
)


def cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    rank = max(tensor.rank for tensor in tensors)
    return concat([t.cast(call.dtype) for t in tensors if t.rank == rank], dim % rank)


def _has_an_empty_part(node: Node) -> bool:
    return any(known_equal(part.shape, (0,)) for part in tensors_of(node.args))


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.cat.default, cat, takes=_has_an_empty_part, any_volume=True)


def cases() -> list[Case]:
    return [
        Case(
            "cat with an empty tensor",
            lambda x: torch.cat([x.new_empty(0), x * 2], 1),
            rows(),
            length(),
        )
    ]
