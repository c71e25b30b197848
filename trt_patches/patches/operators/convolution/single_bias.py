"""A number that is added to a 1-D convolution of dynamic size.

TensorRT-RTX makes a bias of it, with too few axes, and then fails the build.
"""

from __future__ import annotations

import math

from torch.fx import Node

from trt_patches.fx.barriers import negated_twice
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import (
    is_a_convolution,
    is_dynamic,
    known_equal,
    maker_of,
    makes_floats,
    value_of,
)
from trt_patches.pipeline import Match, Purpose, Rule, calls_of


def _check(addition: Node) -> Match | None:
    for y, other in (addition.args[:2], addition.args[1::-1]):
        if not isinstance(y, Node) or not is_a_convolution(maker_of(y)):
            continue
        is_single = known_equal(math.prod(getattr(value_of(other), "shape", ())), 1)
        if (
            is_single
            and makes_floats(y)
            and value_of(y).dim() < 4
            and is_dynamic(value_of(y).shape)
        ):
            return Match(y, replaces=y, readers=[addition])
    return None


RULE = Rule(calls_of(packets("add sub")), _check, negated_twice, Purpose.SPEED)
