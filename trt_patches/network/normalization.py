"""The normalization layer."""

from __future__ import annotations

from collections.abc import Sequence

import tensorrt as trt

from .tensor import Tensor, bits


def normalize(x: Tensor, dims: Sequence[int], scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * scale + shift`"""
    layer = x.net.raw.add_normalization(x.raw, scale.raw, shift.raw, bits(dims))
    return _finished(x, layer, 1, eps)


def normalize_groups(x: Tensor, groups: int, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """The same over groups of channels, with a scale and a shift for each channel."""
    layer = x.net.raw.add_normalization_v2(x.raw, scale.raw, shift.raw, bits(range(2, x.rank)))
    return _finished(x, layer, groups, eps)


def _finished(x: Tensor, layer: trt.ILayer | None, groups: int, eps: float) -> Tensor:
    if layer is not None:
        layer.epsilon, layer.num_groups = eps, groups
        if getattr(layer, "compute_precision", trt.float32) != trt.float32:  # gone in TensorRT 11
            layer.compute_precision = trt.float32
    return x.result(layer)
