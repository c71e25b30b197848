"""Reads a KV cache that a step has just written as two parts: the old cache and the new entries."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches.fx.attention import attention_at, origin, scale_of, shape_of, unrepeated
from trt_patches.fx.families import ATTENTION, RESHAPES, is_elementwise, packets
from trt_patches.fx.nodes import bounds, is_dynamic, known_equal, packet_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes
from trt_patches.pipeline.timed import unless_rtx_on_hopper

from . import products
from .updates import Write, layer, layer_of_a_cache, overlaid, taken_apart, write_behind

PATCH = Patch(
    fault="With TensorRT-RTX on Hopper, a step that writes a few positions of a cache and "
    "then attends to it copies the whole cache, twice.",
    fix="Reads the old cache in place, and corrects the result for the new entries.",
)

aten = torch.ops.aten
_WRITES = packets("index_put index_copy slice_scatter select_scatter")
_REDUCTIONS = packets("sum mean amax amin")
_MOST_ROWS = 16
_LEAST_LENGTH = 256  # a shorter cache is copied in less time than a kernel takes to start


def _cache_write(cache: Node, rows: Node) -> Write | None:
    """The write behind a cache read, if each head has so few query rows that a copy costs more."""
    (_, heads, tokens, _), (_, groups, length, width) = shape_of(rows), shape_of(cache)
    if is_dynamic((heads, groups, width)) or bounds(length)[1] < _LEAST_LENGTH:
        return None
    return write_behind(cache, 2) if 0 < heads * bounds(tokens)[1] <= _MOST_ROWS * groups else None


def _block(cache: Node, rows: Node, write: Write) -> int | None:
    (_, heads, tokens, _), (_, groups, length, _) = shape_of(rows), shape_of(cache)
    return products.block_length(length, heads // groups * tokens, write.most)


def _attention_to_a_write(node: Node) -> Match | None:
    found = attention_at(node)
    if not found or not (keys := _cache_write(found.key, found.query)):
        return None
    write = _cache_write(found.value, found.query)
    block = _block(found.value, found.query, write) if write else None
    values, scale = write if block else found.value, scale_of(found.query, found.scale)
    return Match(found.query, keys, values, found.mask, scale, block, replaces=found.result)


def _factors(node: Node) -> list[Node]:
    """The operands of a 4-D matrix product, which torch.compile flattens to 3-D."""
    factors: list[Any] = list(node.args)
    if node.target is aten.bmm.default and {*map(packet_of, factors)} <= RESHAPES:
        wholes = [factor.args[0] for factor in factors]
        if known_equal([shape_of(f)[1:] for f in factors], [shape_of(w)[2:] for w in wholes]):
            factors = wholes
    left, right = map(shape_of, factors)
    is_plain = len(left) == len(right) == 4 and known_equal(left[:2], right[:2])
    return [*map(origin, factors)] if is_plain else []


def _product_with_a_write(node: Node) -> Match | None:
    """Matches a product with a written cache, in attention that the model writes out explicitly."""
    if not (factors := _factors(node)):
        return None
    left, right = factors
    is_keys = right.target is aten.permute.default and list(right.args[1]) == [0, 1, 3, 2]  # type: ignore[arg-type]
    cache = unrepeated(right.all_input_nodes[0] if is_keys else right)
    if not (write := _cache_write(cache, left)):
        return None
    block = None if is_keys else _block(cache, left, write)
    return Match(left, write, block, node.target is aten.bmm.default) if is_keys or block else None


def _is_only_reduced(node: Node) -> bool:
    """Whether the tensor is only reduced, perhaps after pointwise arithmetic.

    TensorRT fuses all of that into one kernel.
    """

    def reduces(user: Node) -> bool:
        is_pointwise = is_elementwise(user.target)
        return packet_of(user) in _REDUCTIONS or (is_pointwise and _is_only_reduced(user))

    return len(node.users) == 1 and all(map(reduces, node.users))


def _reduced_write(node: Node) -> Match | None:
    if origin(node) is not node or not _is_only_reduced(node):
        return None
    axes = (axis for axis, size in enumerate(shape_of(node)) if bounds(size)[1] >= _LEAST_LENGTH)
    return next((Match(write) for axis in axes if (write := write_behind(node, axis))), None)


RULES = [
    Rule(calls_of(operators), check, replacement, Purpose.SPEED)
    for operators, check, replacement in (
        ({aten.select.int}, layer_of_a_cache, layer),
        (_WRITES, _reduced_write, lambda write: overlaid(taken_apart(write), write.axis)),
        (ATTENTION, _attention_to_a_write, products.attended),
        ({aten.matmul.default, aten.bmm.default}, _product_with_a_write, products.multiplied),
    )
]


not_needed = unless_rtx_on_hopper


def install(edits: Edits) -> None:
    rewrite(edits, route.SPEED_UP, *RULES)


def _step(query: torch.Tensor, cache: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    updated = cache.index_copy(2, at, query * 2)
    return F.scaled_dot_product_attention(query, updated, updated)


def _copies_nothing(case: Case, compile: Compile) -> str | None:
    writes = [node for node in lowered_nodes(case, compile) if packet_of(node) in _WRITES]
    return f"{writes[0].target} copies the cache" if writes else None


def cases() -> list[Case]:
    samples = [
        (torch.randn(2, 2, 1, 32).half(), torch.randn(2, 2, 512, 32).half(), torch.tensor([300]))
    ]
    is_fast = Case("that cache is not copied", _step, samples, inspect=_copies_nothing)
    return [Case("attention to a written cache", _step, samples), *[is_fast] * (not not_needed())]
