"""aten.cat with `torch.tensor([])` among its parts, which is how a growing cache starts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import known_equal, tensors_of
from trt_patches.network import Tensor, concat
from trt_patches.patching.edits import Edits


def cat(call: Call, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    rank = max(tensor.rank for tensor in tensors)
    return concat([t.cast(call.dtype) for t in tensors if t.rank == rank], dim % rank)


def _ordinary(node: Node) -> bool:
    return not any(known_equal(part.shape, (0,)) for part in tensors_of(node.args))


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.cat.default, cat, lambda node, _: not _ordinary(node), _ordinary)
