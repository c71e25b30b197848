"""Pads grouped convolutions so that each weight shape has a distinct number of groups.

TensorRT-RTX specializes kernels for the sizes of a call, and then looks up the kernels of grouped
convolutions by their number of groups, not by their weights. So a convolution with a 7x7 window can
get the kernel of a 5x5, and a wide group can get the kernel of a narrow one. Padding the channels
with extra groups tells the convolutions apart.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from trt_patches.fx.nodes import arguments, is_dynamic, tensors_of, value_of
from trt_patches.network import HALVES
from trt_patches.patching import compilation
from trt_patches.pipeline import Match, Purpose, Rule

from .limits import runs_in_pytorch

aten = torch.ops.aten
_GROUPS = "trt_patches_groups"
_ALIGNMENT = 8  # channels, for the fast kernels


def weight_of(node: Node) -> torch.Tensor:
    weight: torch.Tensor = value_of(node.args[1])
    return weight


def _has_another_kernel(node: Node) -> bool:
    """Whether it uses another kind of kernel, as small half-precision depthwise convolutions do."""
    given, weight = arguments(node), weight_of(node)
    plain = not given["transposed"] and max(given["dilation"]) == 1 and max(given["stride"]) <= 2
    small = weight.shape in [(given["groups"], 1, n, n) for n in (3, 5)]
    return plain and small and weight.dtype in HALVES and given["groups"] % _ALIGNMENT == 0


def padded(
    convolve: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Any, before: int, groups: int
) -> Tensor:
    """Convolves with more groups, and drops their results."""

    def extended(operand: Tensor, axis: int) -> Tensor:
        more = int(operand.shape[axis]) // before * (groups - before)
        return F.pad(operand, [0, 0] * (operand.dim() - 1 - axis) + [0, more])

    bias = bias if bias is None else extended(bias, 0)
    wide = convolve(extended(x, 1), extended(weight, 0), bias, groups)
    return wide.narrow(1, 0, int(wide.shape[1]) // groups * before)


def _apart(x: Tensor, weight: Tensor, bias: Any, options: Any, before: int, groups: int) -> Tensor:
    def convolve(x: Tensor, weight: Tensor, bias: Any, groups: int) -> Any:
        return aten.convolution(x, weight, bias, *options, groups)

    return padded(convolve, x, weight, bias, before, groups)


def _check(node: Node) -> Match:
    x, weight, bias, *options, groups = arguments(node).values()
    return Match(x, weight, bias, options, groups, node.meta.pop(_GROUPS))


def dynamic_grouped(graph: Graph) -> list[Node]:
    """The grouped convolutions for which an engine will specialize kernels."""
    settings, found = compilation.lowering().settings, []
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        if len(tensors_of(node.args[:2])) < 2 or runs_in_pytorch(node, settings):
            continue
        groups = arguments(node)["groups"]
        if isinstance(groups, int) and groups > 1 and is_dynamic(value_of(node.args[0]).shape):
            found.append(node)
    return found


def _sharing_their_groups(graph: Graph) -> list[Node]:
    """The convolutions that need another number of groups, each marked with its own."""
    shapes: dict[int, dict[torch.Size, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in dynamic_grouped(graph):
        shapes[arguments(node)["groups"]][weight_of(node).shape].append(node)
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
                node.meta[_GROUPS] = own
    return [node for node in graph.nodes if _GROUPS in node.meta]


RULE = Rule(_sharing_their_groups, _check, _apart, Purpose.GUARD)
