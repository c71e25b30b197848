"""A stock convolution on float32 copies of its operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch

from trt_patches.network import wrap

from .register import current_net


def in_float32(convert: Callable[[tuple[Any, ...]], trt.ITensor], args: Any) -> trt.ITensor:
    """`args` start with the input, the weights and the bias. The result has the input's type."""
    net = current_net("float32")

    def wide(operand: Any) -> Any:
        if isinstance(operand, trt.ITensor):
            return wrap(net, operand).cast(torch.float32).raw
        return operand.float() if isinstance(operand, torch.Tensor) else operand

    result = convert((*map(wide, args[:3]), *args[3:]))
    return wrap(net, result).cast(wrap(net, args[0]).dtype).raw
