"""Convolutions that no layer of TensorRT can do."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.nodes import is_dynamic, tensors_of, value_of
from trt_patches.upstream.partitioning import is_named_for_pytorch

aten = torch.ops.aten


def beyond_the_layer(node: Node, settings: Any) -> str | None:
    if node.target is not aten.convolution.default or len(tensors_of(node.args[:2])) < 2:
        return None
    x, weight, _, stride, padding, dilation, transposed, extra, _ = value_of(node.args)
    if is_dynamic([x.shape[1], *weight.shape, *stride, *padding, *dilation, *extra]):
        return "its channels or its kernel are dynamic"
    if not x.is_floating_point():
        return "it convolves integers"
    rank = x.dim() - 2
    if transposed and any(len(option) != rank for option in (stride, padding, dilation, extra)):
        return "one number stands for several axes"
    if transposed and upstream.is_rtx() and max(stride) > 1 and max(dilation) > 1:
        return "TensorRT-RTX has no transposed kernel with both a stride and a dilation"
    computed = node.all_input_nodes[1].op != "get_attr" if len(node.all_input_nodes) > 1 else True
    return "its 1-D kernel is computed" if transposed and rank == 1 and computed else None


def runs_in_pytorch(convolution: Node, settings: Any) -> bool:
    return bool(beyond_the_layer(convolution, settings)) or is_named_for_pytorch(
        convolution, settings
    )
