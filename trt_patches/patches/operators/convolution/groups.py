"""A number of groups of its own for each shape of weights.

TensorRT-RTX specializes kernels for the sizes of a call, and then finds those of grouped
convolutions again by their number of groups, not by their weights. So one with a 7x7 window can get
the kernel of a 5x5, and a wide group that of a narrow one. Idle groups of zeros tell them apart.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches.fx.emit import emit, erase_unread
from trt_patches.fx.nodes import arguments, is_dynamic, value_of
from trt_patches.network import HALVES

aten = torch.ops.aten
_ALIGNMENT = 8  # channels, for the fast kernels


def _weight(node: Node) -> torch.Tensor:
    weight: torch.Tensor = value_of(node.args[1])
    return weight


def _has_another_kernel(node: Node) -> bool:
    """As the depthwise convolutions of mobile networks have, in half precision."""
    given, weight = arguments(node), _weight(node)
    plain = not given["transposed"] and max(given["dilation"]) == 1 and max(given["stride"]) <= 2
    small = weight.shape in [(given["groups"], 1, n, n) for n in (3, 5)]
    return plain and small and weight.dtype in HALVES and given["groups"] % _ALIGNMENT == 0


def _regroup(node: Node, groups: int) -> None:
    given: tuple[Any, ...] = node.args
    x, weight, bias, *options, before = given

    def extended(operand: Node, axis: int) -> Node:
        shape = value_of(operand).shape
        ends = [0, 0] * (len(shape) - 1 - axis) + [
            0,
            int(shape[axis]) // before * (groups - before),
        ]
        return emit(operand, aten.constant_pad_nd.default, operand, ends, 0)

    with node.graph.inserting_before(node):
        operands = extended(x, 1), extended(weight, 0), bias and extended(bias, 0)
        wide = emit(node, node.target, *operands, *options, groups)
        new = emit(node, aten.slice.Tensor, wide, 1, 0, int(value_of(node).shape[1]))
    new.meta["val"] = value_of(node)  # the model relies on its strides
    node.replace_all_uses_with(new)
    erase_unread(node)


def tell_apart(convolutions: Sequence[Node]) -> bool:
    """Returns whether it changed any."""
    shapes: dict[int, dict[torch.Size, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in convolutions:
        groups = arguments(node)["groups"]
        if isinstance(groups, int) and groups > 1 and is_dynamic(value_of(node.args[0]).shape):
            shapes[groups][_weight(node).shape].append(node)
    taken = set(shapes)
    for groups, alike in shapes.items():
        if all(_has_another_kernel(node) for nodes in alike.values() for node in nodes):
            continue
        for nodes in sorted(alike.values(), key=len, reverse=True)[1:]:
            width = int(value_of(nodes[0].args[0]).shape[1]) // groups
            own = groups
            while own in taken:
                own += _ALIGNMENT // math.gcd(_ALIGNMENT, width)
            taken.add(own)
            for node in nodes:
                _regroup(node, own)
    return len(taken) > len(shapes)
