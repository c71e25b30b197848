"""Keeps TensorRT from merging a transposition into a linear layer that comes after attention.

Its fused attention leaves the rows ordered by token and then by batch item, and later layers keep
that order. A product that is rewritten to store its result transposed restores the order wrongly,
and reads the first item for the whole batch. Negating twice in between prevents that rewrite.
The same rewrite fails the build in a network with some dynamic 1-D convolutions.
"""

from __future__ import annotations

import functools
import operator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from trt_patches import upstream
from trt_patches.fx.barriers import negated_twice
from trt_patches.fx.epilogues import ahead, behind, is_a_linear_layer
from trt_patches.fx.families import ATTENTION, RESHAPES, UNIT_AXES, packets
from trt_patches.fx.nodes import (
    downstream,
    is_a_convolution,
    is_dynamic,
    known_equal,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, rewrite, route

PATCH = Patch(
    fault="After attention with several heads, a linear layer whose result is transposed gives the "
    "first item's values for the whole batch, as in SegFormer and PVT. On TensorRT-RTX, such a "
    "layer fails the build beside a dynamic 1-D convolution that is followed by GELU or the like.",
    fix="Keeps the transposition out of the layer's kernel.",
    symptoms=("CHECK_EQ(dim_count(), stride_order().size()) failed",),
)

aten = torch.ops.aten
_KEEPING_ROWS = RESHAPES | UNIT_AXES | packets("clone _to_copy")
_HARMLESS = _KEEPING_ROWS | packets("add relu sigmoid silu tanh")  # after a convolution


def _after_attention(graph: Graph) -> list[Node]:
    """TensorRT also fuses attention that is written as products and a softmax."""
    reached = downstream(graph.nodes, lambda node: packet_of(node) in ATTENTION | {aten._softmax})
    return [node for node in reached if packet_of(node) is aten.permute]


def _is_a_dynamic_sequence(node: Node) -> bool:
    return isinstance(x := value_of(node), Tensor) and x.dim() == 3 and is_dynamic(x.shape)


def _fails_the_build(node: Node) -> bool:
    if not (is_a_convolution(node) and _is_a_dynamic_sequence(node)):
        return False
    epilogue = ahead(node) - {node}
    return upstream.is_rtx() and any(packet_of(each) not in _HARMLESS for each in epilogue)


def _transpositions(graph: Graph) -> list[Node]:
    """A convolution does no harm to the layers that are computed from its result."""
    found = set(_after_attention(graph))
    permutes = graph.find_nodes(op="call_function", target=aten.permute.default)
    for convolution in filter(_fails_the_build, graph.nodes):
        later = downstream(graph.nodes, functools.partial(operator.is_, convolution))
        found |= set(filter(_is_a_dynamic_sequence, permutes)).difference(later)
    return sorted(found)


def _passes_the_result(node: Node) -> bool:
    adds_a_bias = packet_of(node) is aten.add and any(x.dim() == 1 for x in tensors_of(node.args))
    return adds_a_bias or packet_of(node) in _KEEPING_ROWS


def _check(permute: Node) -> Match | None:
    x, order = permute.all_input_nodes[0], value_of(permute.args[1])
    if len(order) < 3 or order[-1] % len(order) == len(order) - 1:
        return None
    width = value_of(x).shape[-1]
    sources = filter(is_a_linear_layer, behind(x, _passes_the_result))
    layers = [node for node in sources if known_equal(value_of(node).shape[-1], width)]
    return Match(max(layers), replaces=max(layers)) if layers else None


RULE = Rule(_transpositions, _check, negated_twice, Purpose.GUARD)


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


class _ChannelsFirst(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.widen = nn.Linear(32, 128)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(2, (2, 16)).transpose(1, 2) for layer in self.project[:3])
        attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        channels: Tensor = self.widen(self.project[3](attended) + x).mT
        return channels


def cases() -> list[Case]:
    sample = (torch.randn(3, 192, 32).half(),)
    return [Case("tokens as channels", _ChannelsFirst().half(), [sample], needs_gpu=True)]
