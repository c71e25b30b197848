"""Widens the groups of a dynamic convolution where they are narrow, as in RegNet.

For groups with four to eight inputs and a multiple of eight outputs, TensorRT-RTX specializes one
kind of kernel for small calls and another for large ones. Once an engine has run one kind, the
other gives garbage or reads out of bounds. Wider groups do not have that fault.

Merging groups with block-diagonal weights needs no further kernel, but spreads a NaN or an infinity
to the other groups. So unless the model mixes the channels next, each group is padded instead.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.epilogues import ahead
from trt_patches.fx.families import RESHAPES
from trt_patches.fx.nodes import arguments, is_a_convolution, packet_of, tensors_of
from trt_patches.pipeline import Match, Purpose, Rule

from .groups import dynamic_grouped, padded, weight_of

aten = torch.ops.aten
_SUSPECT = range(3, 16)  # inputs of a group. With 2 and with 16, the kernels are known to be right.
_ALIGNMENT = 8


def _check(node: Node) -> Match | None:
    x, weight, bias, *options, groups = arguments(node).values()
    outputs, inputs = map(int, weight_of(node).shape[:2])
    if arguments(node)["transposed"] or inputs not in _SUSPECT or outputs // groups % _ALIGNMENT:
        return None
    merged = min(math.ceil(_SUSPECT.stop / inputs), groups) if _is_mixed_next(node) else 1
    return Match(x, weight, bias, options, groups, merged)


def _is_mixed_next(node: Node) -> bool:
    """Whether only dense convolutions read it, perhaps behind activations or a squeeze's mean."""
    between = ahead(node, lambda each: packet_of(each) not in RESHAPES)
    between |= {user for each in between for user in each.users if packet_of(user) is aten.mean}
    readers = {user for each in between for user in each.users} - between
    readers = {reader for reader in readers if tensors_of(reader) or reader.op == "output"}
    return all(is_a_convolution(n) and arguments(n).get("groups") == 1 for n in readers)


def _widened(x: Tensor, weight: Tensor, bias: Any, options: Any, groups: int, merged: int) -> Any:
    if merged > 1:
        return _merged(x, weight, bias, options, groups, merged)
    more = [0, 0] * (x.dim() - 2) + [0, _SUSPECT.stop - int(weight.shape[1])]
    x = F.pad(x.unflatten(1, (groups, int(weight.shape[1]))), more).flatten(1, 2)
    return aten.convolution(x, F.pad(weight, more), bias, *options, groups)


def _merged(x: Tensor, weight: Tensor, bias: Any, options: Any, groups: int, merged: int) -> Tensor:
    def convolve(x: Tensor, weight: Tensor, bias: Any, groups: int) -> Tensor:
        rows, width, *window = map(int, weight.shape)
        blocks = weight.reshape(groups // merged, merged, rows // groups, width, -1).unbind(1)
        shifts = ((0, 0, n * width, (merged - 1 - n) * width) for n in range(merged))
        wide = torch.stack(list(map(F.pad, blocks, shifts)), 1).reshape(rows, -1, *window)
        result: Tensor = aten.convolution(x, wide, bias, *options, groups // merged)
        return result

    if groups % merged:
        return padded(convolve, x, weight, bias, groups, groups + -groups % merged)
    return convolve(x, weight, bias, groups)


RULE = Rule(dynamic_grouped, _check, _widened, Purpose.GUARD)
