"""A product of one row, whose result is combined with its own input.

Such a product is a reduction, in which each thread keeps the element that it has multiplied. The
kernel then takes that element for the one at the place of the result.
"""

from __future__ import annotations

from torch.fx import Node

from trt_patches.fx.barriers import behind_a_gather
from trt_patches.fx.epilogues import ahead, behind
from trt_patches.fx.families import BIASED_PRODUCTS, MATRIX_PRODUCTS, VECTOR_PRODUCTS
from trt_patches.fx.nodes import factors_of, is_dynamic, value_of
from trt_patches.pipeline import Match, Purpose, Rule, calls_of

_LONGEST = 64  # TensorRT-RTX fuses no epilogue into the reduction of 48 or more terms


def _check(product: Node) -> Match | None:
    length = value_of(product).numel()
    if is_dynamic(length) or not 1 < length <= _LONGEST:
        return None
    read_later = {x for node in ahead(product) - {product} for x in node.all_input_nodes}
    for row in factors_of(product):
        shape = value_of(row).shape
        is_a_row = not is_dynamic(shape) and [n for n in shape if n != 1] == [length]
        if is_a_row and any(node.op != "get_attr" for node in behind(row) & read_later):
            return Match(row, replaces=row, readers=[product])
    return None


RULE = Rule(
    calls_of(MATRIX_PRODUCTS | BIASED_PRODUCTS | VECTOR_PRODUCTS),
    _check,
    behind_a_gather,
    Purpose.GUARD,
)
