"""The gather and scatter layers.

TensorRT defines neither for a negative index. With dynamic shapes, the scatter layer silently
drops the updates beyond the number of elements that it writes into, so it must never get more.
"""

from __future__ import annotations

import tensorrt as trt

from .size import maximum
from .tensor import Tensor


def take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Replaces an axis by the axes of `index`, picking whole slices."""
    return x.result(x.net.raw.add_gather(x.raw, index.raw, dim), x.resized(dim, *index.shape))


def take_along(x: Tensor, dim: int, index: Tensor) -> Tensor:
    layer = x.net.raw.add_gather_v2(x.raw, index.raw, trt.GatherMode.ELEMENT)
    layer.axis = dim
    return x.result(layer, index.shape)


def put_rows(x: Tensor, coordinates: Tensor, rows: Tensor) -> Tensor:
    """Replaces the slices at `coordinates`, whose last axis runs over the leading axes of `x`.

    `rows` must be no larger than `x`.
    """
    return x.result(x.net.raw.add_scatter(x.raw, coordinates.raw, rows.raw, trt.ScatterMode.ND))


def put_along(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    size = x.shape[dim]
    room = x.pad(dim, maximum(size, index.shape[dim]))
    layer = x.net.raw.add_scatter(room.raw, index.raw, values.raw, trt.ScatterMode.ELEMENT)
    if layer is not None:
        layer.axis = dim
    return room.result(layer).window(dim, 0, size)
