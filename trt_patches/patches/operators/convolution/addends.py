"""Terms that TensorRT-RTX takes into a convolution's kernel in the wrong shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from trt_patches.fx.barriers import negated_twice
from trt_patches.fx.epilogues import behind, is_pointwise
from trt_patches.fx.families import VIEWS_AND_CASTS, packets
from trt_patches.fx.nodes import (
    is_a_convolution,
    is_dynamic,
    known_equal,
    maker_of,
    makes_floats,
    packet_of,
    value_of,
)
from trt_patches.pipeline import Match, Purpose, Rule, calls_of


def _rule(is_misread: Callable[[Node, Any], bool], purpose: Purpose) -> Rule:
    """`is_misread` gets one term of a sum and the shape of the other."""

    def check(addition: Node) -> Match | None:
        for y, other in (addition.args[:2], addition.args[1::-1]):
            shape = getattr(value_of(other), "shape", ())
            if isinstance(y, Node) and is_misread(y, shape) and makes_floats(y):
                return Match(y, replaces=y, readers=[addition])
        return None

    return Rule(calls_of(packets("add sub")), check, negated_twice, purpose)


def _is_a_single_number(y: Node, shape: Any) -> bool:
    """In a dynamic 1-D convolution it becomes a bias with too few axes, which fails the build."""
    if not is_a_convolution(maker_of(y)) or not known_equal(math.prod(shape), 1):
        return False
    return value_of(y).dim() < 4 and is_dynamic(value_of(y).shape)


def _is_a_number_for_each_sample(y: Node, shape: Any) -> bool:
    """It becomes the residual input, which the kernel reads as if it had the result's shape."""
    if len(shape) < 3 or known_equal(shape[0], 1) or not known_equal(math.prod(shape[1:]), 1):
        return False
    sources = behind(y, lambda node: is_pointwise(node) or packet_of(node) in VIEWS_AND_CASTS)
    return any(map(is_a_convolution, sources))


RULES = (
    _rule(_is_a_single_number, Purpose.SPEED),
    _rule(_is_a_number_for_each_sample, Purpose.GUARD),
)
