"""aten.slice"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, ceil_div, highest, lowest, maximum, minimum
from trt_patches.patching.edits import Edits

_END = 2**62  # PyTorch spells "to the end" as a huge bound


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


def extent(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first position and the length of `[start:end:step]`, by Python's rules."""
    first = 0 if start is None else _clamp(start, size)
    stop = size if end is None else _clamp(end, size)
    length = ceil_div(maximum(stop - first, 0), minimum(step, _END))
    return first if highest(length) > 0 else 0, length


def _clamp(bound: Size, size: Size) -> Size:
    if lowest(bound) >= _END:
        return size
    if highest(bound) <= -_END:
        return 0
    negative = minimum(maximum(-bound, 0), 1)
    return minimum(maximum(bound + negative * size, 0), size)


def _keep_bounds(inner: Callable[..., Any], graph: Any, *args: Any) -> Any:
    """The pass rewrites a bound of `-n` as `size - n`: wrong for n = 0 and beyond the size."""
    return graph if args else False  # a pass in 2.14, a step that reports a change in 2.15


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.slice.Tensor, slice_)
    if upstream.has("rewrite_negative_bounds"):
        edits.intercept(upstream.hook("rewrite_negative_bounds"), _keep_bounds)
