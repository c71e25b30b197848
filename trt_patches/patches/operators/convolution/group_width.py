"""Merges the groups of a dynamic convolution where they are narrow, as in RegNet.

For groups with four to eight inputs and a multiple of eight outputs, TensorRT-RTX specializes one
kind of kernel for small calls and another for large ones. Once an engine has run one kind, the
other gives garbage or reads out of bounds. Wider groups with block-diagonal weights compute the
same, and do not have that fault.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.nodes import arguments
from trt_patches.pipeline import Match, Purpose, Rule

from .groups import dynamic_grouped, padded, weight_of

_SUSPECT = range(3, 16)  # inputs of a group. With 2 and with 16, the kernels are known to be right.
_ALIGNMENT = 8


def _check(node: Node) -> Match | None:
    x, weight, bias, *options, groups = arguments(node).values()
    outputs, inputs = map(int, weight_of(node).shape[:2])
    if inputs not in _SUSPECT or outputs // groups % _ALIGNMENT:
        return None
    return Match(x, weight, bias, options, groups, min(math.ceil(_SUSPECT.stop / inputs), groups))


def _merged(x: Tensor, weight: Tensor, bias: Any, options: Any, groups: int, merged: int) -> Tensor:
    def convolve(x: Tensor, weight: Tensor, bias: Any, groups: int) -> Tensor:
        rows, width, *window = map(int, weight.shape)
        blocks = weight.reshape(groups // merged, merged, rows // groups, width, -1).unbind(1)
        shifts = ((0, 0, n * width, (merged - 1 - n) * width) for n in range(merged))
        wide = torch.stack(list(map(F.pad, blocks, shifts)), 1).reshape(rows, -1, *window)
        result: Tensor = torch.ops.aten.convolution(x, wide, bias, *options, groups // merged)
        return result

    if groups % merged:
        return padded(convolve, x, weight, bias, groups, groups + -groups % merged)
    return convolve(x, weight, bias, groups)


RULE = Rule(dynamic_grouped, _check, _merged, Purpose.GUARD)
