"""Reads a cache that a step has written to as the old cache and the new entries, apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.attention import attention_at, origin, shape_of, unrepeated
from trt_patches.fx.emit import cast, erase_unread, regrouped, reshaped, sizes_of
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import (
    bounds,
    is_dynamic,
    known_equal,
    packet_of,
    value_of,
)
from trt_patches.patching import journal
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.calls import lowering_settings
from trt_patches.upstream.partitioning import is_named_for_pytorch

from . import products
from .updates import Write, overlaid, read_layers_directly, taken_apart, write_behind

PATCH = Patch(
    fault="With TensorRT-RTX on Hopper, a step that writes a few positions of a cache and "
    "then attends to it copies the whole cache, twice.",
    fix="Multiplies with the old cache where it lies, and mends the result for the new entries.",
    first="2.12",
)

aten = torch.ops.aten
_RESHAPES = packets("view reshape _reshape_copy")
_WRITES = packets("index_put index_copy slice_scatter select_scatter")
_REDUCTIONS = packets("sum mean amax amin")
_MOST_ROWS = 16
_LEAST_LENGTH = 256  # a shorter cache is copied in less time than a kernel takes to start


def _cache_write(cache: Node, rows: Node) -> Write | None:
    """If so few rows meet each head of the cache that a copy of it would be the greater cost."""
    (_, heads, tokens, _), (_, groups, length, width) = shape_of(rows), shape_of(cache)
    if is_dynamic((heads, groups, width)) or bounds(length)[1] < _LEAST_LENGTH:
        return None
    return write_behind(cache, 2) if 0 < heads * bounds(tokens)[1] <= _MOST_ROWS * groups else None


def _block(cache: Node, rows: Node, write: Write) -> int | None:
    (_, heads, tokens, _), (_, groups, length, _) = shape_of(rows), shape_of(cache)
    return products.block_length(length, heads // groups * tokens, write.count)


def _attend(node: Node) -> bool:
    attention = attention_at(node)
    if not attention or not (keys := _cache_write(attention.key, attention.query)):
        return False
    write = _cache_write(attention.value, attention.query)
    block = _block(attention.value, attention.query, write) if write else None
    values = taken_apart(write) if write and block else None
    attention.replace(products.attended(attention, taken_apart(keys), values, block))
    erase_unread(node)
    return True


def _factors(node: Node) -> list[Node]:
    """Of a product of four axes, which torch.compile flattens to three."""
    if node.target not in (aten.matmul.default, aten.bmm.default):
        return []
    factors: list[Any] = list(node.args)
    if node.target is aten.bmm.default and {*map(packet_of, factors)} <= _RESHAPES:
        wholes = [factor.args[0] for factor in factors]
        if known_equal([shape_of(f)[1:] for f in factors], [shape_of(w)[2:] for w in wholes]):
            factors = wholes
    left, right = map(shape_of, factors)
    is_plain = len(left) == len(right) == 4 and known_equal(left[:2], right[:2])
    return [*map(origin, factors)] if is_plain else []


def _multiply(node: Node) -> bool:
    """Attention that the model spells out."""
    if not (factors := _factors(node)):
        return False
    left, right = factors
    is_keys = right.target is aten.permute.default and list(right.args[1]) == [0, 1, 3, 2]  # type: ignore[arg-type]
    cache = unrepeated(right.all_input_nodes[0] if is_keys else right)
    if not (write := _cache_write(cache, left)):
        return False
    groups = shape_of(cache)[1]
    if is_keys:
        result = products.scores(regrouped(left, int(groups)), taken_apart(write))
    elif block := _block(cache, left, write):
        result = products.mixed(regrouped(left, int(groups)), taken_apart(write), block)
    else:
        return False
    result = regrouped(cast(result, value_of(node).dtype), int(shape_of(left)[1]))
    if node.target is aten.bmm.default:
        result = reshaped(result, sizes_of(node.all_input_nodes[0])[0], *sizes_of(result)[2:])
    node.replace_all_uses_with(result)
    return True


def _is_only_reduced(node: Node) -> bool:
    """Perhaps after arithmetic on each element: TensorRT makes one kernel of all that."""

    def reduces(user: Node) -> bool:
        tags = getattr(user.target, "tags", ())
        is_pointwise = torch.Tag.pointwise in tags or user.target is aten._to_copy.default
        return packet_of(user) in _REDUCTIONS or (is_pointwise and _is_only_reduced(user))

    return len(node.users) == 1 and all(map(reduces, node.users))


def _select(node: Node) -> bool:
    if not _is_only_reduced(node):
        return False
    for axis, length in enumerate(shape_of(node)):
        write = bounds(length)[1] >= _LEAST_LENGTH and write_behind(node, axis)
        if write and write.node is node:
            update = taken_apart(write)
            node.replace_all_uses_with(overlaid(update.old, axis, update.new, update.positions))
            return True
    return False


def _rewrite(graph: Graph, settings: Any) -> bool:
    if changed := read_layers_directly(graph):
        graph.eliminate_dead_code()
    for node in list(graph.nodes):
        if node.op == "call_function" and not is_named_for_pytorch(node, settings):
            with graph.inserting_before(node):
                rules = (_select,) if packet_of(node) in _WRITES else (_attend, _multiply)
                changed |= any(rule(node) for rule in rules)
    return changed


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    writes = any(packet_of(node) in _WRITES for node in gm.graph.nodes)
    if writes and _rewrite(gm.graph, lowering_settings(args, kwargs)):
        journal.note(__name__)
        gm.graph.eliminate_dead_code()
        gm.recompile()
    return inner(gm, *args, **kwargs)


def not_needed() -> str | None:
    is_timed = upstream.is_rtx_on_hopper()
    return None if is_timed else "it is known to be faster only with TensorRT-RTX on Hopper"


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("post_lowering"), _lower)


def _step(query: torch.Tensor, cache: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    updated = cache.index_copy(2, at, query * 2)
    return F.scaled_dot_product_attention(query, updated, updated)


def _copies_nothing(case: Case, compile: Compile) -> str | None:
    writes: list[Node] = []

    def watch(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        writes.extend(node for node in gm.graph.nodes if packet_of(node) in _WRITES)
        return inner(gm, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("compile_module"), watch)
        compile(case)
    return f"{writes[0].target} copies the cache" if writes else None


def cases() -> list[Case]:
    samples = [
        (torch.randn(2, 2, 1, 32).half(), torch.randn(2, 2, 512, 32).half(), torch.tensor([300]))
    ]
    if not upstream.at_least(PATCH.first):
        return [Case("attention to a written cache", _step, samples, may_fall_back=True)]
    is_fast = Case("that cache is not copied", _step, samples, inspect=_copies_nothing)
    return [Case("attention to a written cache", _step, samples), *[is_fast] * (not not_needed())]
