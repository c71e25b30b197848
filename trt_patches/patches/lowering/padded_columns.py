"""Keeps the padding of a product's operand from becoming NaN.

TensorRT-RTX pads the axis that a product sums over to an aligned length. Between two products it
pads before the pointwise work, and trusts the zeros in the next weights to cancel whatever that
work makes of the padding. They do not cancel an infinity or a NaN.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, Node

from trt_patches import upstream
from trt_patches.fx.barriers import behind_a_gather
from trt_patches.fx.epilogues import behind, is_a_product, is_pointwise
from trt_patches.fx.families import ATTENTION, VIEWS, packets
from trt_patches.fx.nodes import (
    factors_of,
    is_a_convolution,
    is_dynamic,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.patching.case import Case, length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, rewrite, route

PATCH = Patch(
    fault="A linear layer returns NaN if its input comes from another one through a logarithm, a "
    "root or a negative power, at a width that is no multiple of 8.",
    fix="Makes TensorRT pad that input after the function, and treats convolutions alike.",
)

_ALIGNMENT = 8
_MOVES = VIEWS | packets("cat constant_pad_nd")
_UNBOUNDED = packets(
    "log log2 log10 log1p sqrt rsqrt exp exp2 expm1 sinh cosh asin acos acosh atanh"
)


def _can_be_infinite(node: Node) -> bool:
    """Whether small finite operands can give an infinity or a NaN. A division stops the padding."""
    if packet_of(node) is torch.ops.aten.pow:
        exponent = node.args[1]
        return not (isinstance(exponent, (int, float)) and exponent >= 0 and exponent % 1 == 0)
    numbers = (number for number in node.args if isinstance(number, float))
    return packet_of(node) in _UNBOUNDED or not all(map(math.isfinite, numbers))


def _passes_padding(node: Node) -> bool:
    return is_pointwise(node) or packet_of(node) in _MOVES


def _products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if is_a_product(node) and packet_of(node) not in ATTENTION]


def _check(product: Node) -> Match | None:
    x = factors_of(product)[0]
    if not isinstance(x, Node) or not tensors_of(x):
        return None
    width = value_of(x).shape[1 if is_a_convolution(product) else -1]
    if is_dynamic(width) or width % _ALIGNMENT == 0:
        return None
    sources = behind(x, _passes_padding)
    is_prone = any(map(is_a_product, sources)) and any(map(_can_be_infinite, sources))
    return Match(x, replaces=x, readers=[product]) if is_prone else None


RULE = Rule(_products, _check, behind_a_gather, Purpose.GUARD)


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "only TensorRT-RTX is known to pad like that"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


class _Loudness(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters, self.score = nn.Parameter(torch.rand(13, 64)), nn.Linear(13, 1)

    def forward(self, power: Tensor) -> Tensor:
        loudness: Tensor = self.score(F.linear(power, self.filters).log())
        return loudness


def cases() -> list[Case]:
    samples = [(torch.rand(frames, 64).half(),) for frames in (24, 7)]
    model = _Loudness().half()
    return [Case("the logarithm of 13 bands", model, samples, length(64), needs_gpu=True)]
