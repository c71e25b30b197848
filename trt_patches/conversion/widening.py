"""Converts an fp16 convolution or product with float32 copies of its operands."""

from __future__ import annotations

from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches.fx.nodes import packet_of
from trt_patches.network import Tensor, as_tensor, constant, wrap
from trt_patches.pipeline import Convert

from .register import current_net

aten = torch.ops.aten


def in_float32(convert: Convert, args: Any) -> trt.ITensor:
    """`args` start with the input, the weights and the bias. The result has the input's type."""
    net = current_net("float32")

    def wide(operand: Any) -> Any:
        if isinstance(operand, trt.ITensor):
            return wrap(net, operand).cast(torch.float32).raw
        return operand.float() if isinstance(operand, torch.Tensor) else operand

    x = kept_apart(wrap(net, args[0]))
    result = convert((*map(wide, (x.raw, *args[1:3])), *args[3:]))
    return kept_apart(wrap(net, result).cast(x.dtype)).raw


def product_in_float32(node: Node, args: Any, kwargs: Any) -> trt.ITensor:
    """For a product with a matrix of weights, which stay in fp16 in the engine's memory."""
    net = current_net("float32")
    wide = [as_tensor(net, each).cast(torch.float32) for each in args if each is not None]
    x, weight, *bias = (*wide[1:], wide[0]) if packet_of(node) is aten.addmm else wide
    weight = weight.permute([1, 0]) if packet_of(node) is aten.linear else weight
    y, alpha, beta = x @ weight.with_rank(x.rank), kwargs.get("alpha", 1), kwargs.get("beta", 1)
    y = y if alpha == 1 else y * alpha
    y = y + bias[0].with_rank(y.rank) * beta if bias and beta else kept_apart(y, y.rank - 1)
    return y.cast(torch.float16).raw


def kept_apart(x: Tensor, axis: int = 1) -> Tensor:
    """Adds zeros, which keeps TensorRT from merging the layers on either side.

    A convolution's kernel is wrong if it ends in a cast to fp16 and another straight back, and a
    product between two casts becomes an fp16 product again.
    """
    if not isinstance(channels := x.shape[axis], int):
        return x
    zeros = torch.zeros(channels, dtype=x.dtype, device="cpu")
    return x + constant(x.net, zeros).along(axis, x.rank)
