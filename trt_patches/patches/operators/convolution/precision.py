"""Convolutions that TensorRT-RTX does right only in float32."""

from __future__ import annotations

import math
from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches.conversion.widening import in_float32
from trt_patches.patching import compilation
from trt_patches.pipeline import Convert

aten = torch.ops.aten


def _needs_float32(x: Any, weight: Any, _: Any, stride: Any, *rest: Any) -> bool:
    """Whether it is a bf16 transposed convolution or an fp16 patch embedding.

    TensorRT-RTX has no layer for the former, and accumulates the latter in fp16. A patch embedding
    sums hundreds of terms, and is a small part of a model's work.
    """
    if rest[2]:
        return bool(x.dtype == trt.bfloat16)
    _, channels, *window = weight.shape
    is_cheap = rest[4] == 1 or window == list(stride)  # a sliding depthwise one is not
    is_patch = channels <= 4 and is_cheap and math.prod(window) >= 64
    return is_patch and isinstance(weight, torch.Tensor) and x.dtype == trt.float16


def widen(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    if not _needs_float32(*args):
        return convert(args)
    compilation.note(__name__)
    return in_float32(convert, args)
