"""Merges the groups of a dynamic convolution so that none has eight channels.

For groups of that width, TensorRT-RTX specializes one kind of kernel for small calls and another
for large ones. Once an engine has run one kind, the other gives garbage or reads out of bounds.
Wider groups with block-diagonal weights compute the same, and do not have that fault.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.nodes import arguments
from trt_patches.pipeline import Match, Purpose, Rule

from .groups import dynamic_grouped, padded, weight_of

_FAULTY = 8


def _check(node: Node) -> Match | None:
    x, weight, bias, *options, groups = arguments(node).values()
    widths = weight_of(node).shape[0] // groups, weight_of(node).shape[1]
    if _FAULTY not in widths or 1 in widths:
        return None
    merged = 4 if _FAULTY // 2 in widths else 2
    return Match(x, weight, bias, options, groups, merged)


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
