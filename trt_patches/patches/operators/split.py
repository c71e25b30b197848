"""aten.split and split_with_sizes with dynamic sizes, which `chunk` and `unbind` become too"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import is_dynamic, tensors_of, value_of
from trt_patches.network import Size, Tensor
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Splitting along a dynamic axis, or into dynamic lengths, crashes or runs in PyTorch.",
    fix="Uses one slice for each part.",
    symptoms=("Can't chunk on dynamic shape dimension!",),
    reports=("https://github.com/pytorch/TensorRT/issues/3347",),
)


def split_with_sizes(
    call: Call, x: Tensor, split_sizes: Sequence[Size], dim: int = 0
) -> list[Tensor]:
    starts = itertools.accumulate(split_sizes, initial=0)
    return [x.window(dim % x.rank, *part) for part in zip(starts, split_sizes, strict=False)]


def split(call: Call, x: Tensor, split_size: Size, dim: int = 0) -> list[Tensor]:
    """Export has fixed the number of parts."""
    whole = len(value_of(call.node)) - 1
    last = x.shape[dim] - split_size * whole
    return split_with_sizes(call, x, [*[split_size] * whole, last], dim)


def _has_dynamic_sizes(node: Node) -> bool:
    return any(is_dynamic(tensor.shape) for tensor in tensors_of((node, node.args[0])))


def _declines(node: Node, settings: Any) -> str | None:
    """A profile takes each length at its greatest, and together those exceed the tensor."""
    is_so = len(free_unbacked_symbols(value_of(node.args[1]))) > 1
    return "several of its lengths come from the data" if is_so else None


def install(edits: Edits) -> None:
    aten = torch.ops.aten
    for op, converter in (
        (aten.split.Tensor, split),
        (aten.split_with_sizes.default, split_with_sizes),
    ):
        register(edits, op, converter, _declines, takes=_has_dynamic_sizes, any_volume=True)


def cases() -> list[Case]:
    return [
        Case(
            "halves of a dynamic axis",
            lambda x: torch.sub(*torch.cat([x, x * 3]).split([x.shape[0]] * 2)),
            rows(),
            length(),
        )
    ]
