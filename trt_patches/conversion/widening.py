"""Runs the upstream convolution converter on float32 copies of its operands."""

from __future__ import annotations

from typing import Any

import tensorrt as trt
import torch

from trt_patches.network import Tensor, constant, wrap
from trt_patches.pipeline import Convert

from .register import current_net


def in_float32(convert: Convert, args: Any) -> trt.ITensor:
    """`args` start with the input, the weights and the bias. The result has the input's type."""
    net = current_net("float32")

    def wide(operand: Any) -> Any:
        if isinstance(operand, trt.ITensor):
            return wrap(net, operand).cast(torch.float32).raw
        return operand.float() if isinstance(operand, torch.Tensor) else operand

    x = _kept_apart(wrap(net, args[0]))
    result = convert((*map(wide, (x.raw, *args[1:3])), *args[3:]))
    return _kept_apart(wrap(net, result).cast(x.dtype)).raw


def _kept_apart(x: Tensor) -> Tensor:
    """A convolution's kernel is wrong if it ends in a cast to fp16 and another straight back."""
    if not isinstance(channels := x.shape[1], int):
        return x
    zeros = torch.zeros(channels, dtype=x.dtype, device="cpu")
    return x + constant(x.net, zeros).along(1, x.rank)
