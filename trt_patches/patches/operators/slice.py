"""aten.slice, and aten.select at a position that depends on a size"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.conversion.slicing import extent
from trt_patches.network import Size, Tensor, highest
from trt_patches.patching.case import Case, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Negative and out-of-range bounds fail or read out of bounds on dynamic axes. "
    "Through 2.14 `x[n // 2]` crashes.",
    fix="Clamps the bounds as Python does, at run time where the size ranges do not settle the "
    "result.",
    symptoms=("Could not get tensor shape",),
    reports=(
        "https://github.com/pytorch/TensorRT/issues/4607",
        "https://github.com/pytorch/TensorRT/pull/4486",
    ),
)


def slice_(
    call: Call,
    x: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Tensor:
    dim %= x.rank
    first, length = extent(x.shape[dim], start, end, step)
    return x.window(dim, first, length, step if highest(length) > 1 else 1)


def select(call: Call, x: Tensor, dim: int, index: Size) -> Tensor:
    dim %= x.rank
    first, _ = extent(x.shape[dim], index, None, 1)
    return x.window(dim, first, 1, 1).reshape([*x.shape[:dim], *x.shape[dim + 1 :]])


def _at_a_size(node: Node) -> bool:
    return isinstance(node.args[2], Node)


def _keep_bounds(inner: Callable[..., Any], graph: Any, *args: Any) -> Any:
    """The pass rewrites a bound of `-n` as `size - n`: wrong for n = 0 and beyond the size."""
    return graph if args else False  # a pass in 2.14, a step that reports a change in 2.15


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.slice.Tensor, slice_, any_volume=True)
    if not upstream.does("select at a dynamic position"):
        register(edits, torch.ops.aten.select.int, select, takes=_at_a_size)
    if upstream.has("rewrite_negative_bounds"):
        edits.intercept(upstream.hook("rewrite_negative_bounds"), _keep_bounds)


def cases() -> list[Case]:
    return [Case("x[:, -1:], dynamic", lambda x: x[:, -1:] * 2, grids(), batch_and_length())]
