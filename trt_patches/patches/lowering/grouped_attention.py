"""Attends with a group's queries stacked, instead of repeating its keys and values for each."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.emit import emit
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import (
    arguments,
    bounds,
    example_size,
    is_dynamic,
    known_equal,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.patching import journal
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="A decode step with grouped-query attention copies the whole cache for each head of a "
    "group.",
    fix="For up to 16 tokens, makes the heads of a group the rows of one query.",
    first="2.12",
)

aten = torch.ops.aten
_ATTEND = aten.scaled_dot_product_attention.default
_REPEAT = packets("view reshape _reshape_copy"), packets("expand"), packets("unsqueeze")
_MOST_TOKENS = 16  # beyond, the repeat is small beside the attention, and the mask would grow


def _operand(node: Node) -> Node:
    """Past clones, and slices that take everything."""
    source = node.all_input_nodes[0]
    is_whole = packet_of(source) is aten.slice and known_equal(
        tuple(value_of(source).shape), tuple(value_of(source.args[0]).shape)
    )
    return _operand(source) if is_whole or packet_of(source) is aten.clone else source


def _unrepeated(node: Node) -> Node:
    """The source of `x[:, :, None].expand(...).flatten(1, 2)`, or else the node itself."""
    chain = [node]
    for kinds in _REPEAT:
        if packet_of(chain[-1]) not in kinds:
            return node
        chain.append(_operand(chain[-1]))
    merged, expanded, single, source = (tuple(value_of(part).shape) for part in chain)
    if len(source) != 4 or len(expanded) != 5:
        return node
    batch, heads, *rest = source
    group = expanded[2]
    wanted = (batch, heads * group, *rest), (batch, heads, group, *rest), (batch, heads, 1, *rest)
    return chain[-1] if known_equal((merged, expanded, single), wanted) else node


def _operands(node: Node) -> tuple[Node, Node] | None:
    """The keys and values, once for each group, if that is all that the node needs."""
    given = arguments(node)
    query, key, value = (given[name] for name in ("query", "key", "value"))
    if given["is_causal"] or given["dropout_p"] or value_of(query).dim() != 4:
        return None
    sources = _unrepeated(key), _unrepeated(value)
    q, k, v = (tuple(value_of(part).shape) for part in (query, *sources))
    if not len(k) == len(v) == 4 or is_dynamic((q[1], k[1])):
        return None
    if not known_equal((*k[:2], k[0], k[3]), (*v[:2], q[0], v[3])):
        return None
    is_grouped = q[1] > k[1] and (given["enable_gqa"] or value_of(key).shape[1] == q[1])
    return sources if is_grouped and bounds(q[2])[1] <= _MOST_TOKENS else None


def _sizes(node: Node) -> list[Any]:
    shape = value_of(node).shape
    return [
        emit(node, aten.sym_size.int, node, axis) if is_dynamic(size) else int(size)
        for axis, size in enumerate(shape)
    ]


def _stacked(x: Node, group: int) -> Node:
    """[batch, groups * group, rows, width] as [batch, groups, group * rows, width]."""
    batch, heads, rows, width = _sizes(x)
    rows = rows * group if isinstance(rows, int) else emit(x, operator.mul, rows, group)
    return emit(x, aten._reshape_copy.default, x, [batch, heads // group, rows, width])


def _stacked_mask(mask: Node, query: Node, group: int) -> Node:
    while value_of(mask).dim() < 4:
        mask = emit(mask, aten.unsqueeze.default, mask, 0)
    batch, heads, _, length = _sizes(mask)
    shape = [
        batch,
        group if heads == 1 else int(value_of(query).shape[1]),
        _sizes(query)[2],
        length,
    ]
    return _stacked(emit(mask, aten.expand.default, mask, shape), group)


def _fold(node: Node, key: Node, value: Node) -> None:
    query, mask, scale = (arguments(node)[name] for name in ("query", "attn_mask", "scale"))
    group = int(value_of(query).shape[1] // value_of(key).shape[1])
    with node.graph.inserting_before(node):
        masks = [_stacked_mask(mask, query, group)] if mask else []
        scaled = {} if scale is None else {"scale": scale}
        attended = emit(node, _ATTEND, _stacked(query, group), key, value, *masks, **scaled)
        result = emit(node, aten._reshape_copy.default, attended, _sizes(query))
    result.meta["val"] = value_of(node)  # its strides are the ones that the model relies on
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    for node in gm.graph.find_nodes(op="call_function", target=_ATTEND):
        if operands := _operands(node):
            journal.note(__name__)
            _fold(node, *operands)
    return inner(gm, *args, **kwargs)


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("post_lowering"), _lower)


def _step(query: torch.Tensor, cache: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    repeated = cache.repeat_interleave(4, 1)
    return F.scaled_dot_product_attention(query, repeated, repeated, mask)


def _step_as_exported(query: torch.Tensor, cache: torch.Tensor, mask: torch.Tensor) -> Any:
    repeated = cache.repeat_interleave(4, 1)
    return _ATTEND(query, repeated, repeated, mask)


def _repeats_nothing(case: Case, compile: Compile) -> str | None:
    largest = [0]

    def watch(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        largest.extend(map(example_size, tensors_of(list(gm.graph.nodes))))
        return inner(gm, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("compile_module"), watch)
        compile(case)
    return "the cache is repeated" if max(largest) > case.samples[0][1].numel() else None


def cases() -> list[Case]:
    sample = torch.randn(2, 8, 1, 32).half(), torch.randn(2, 2, 64, 32).half()
    samples = [(*sample, (torch.arange(64) < 40)[None])]
    if not upstream.at_least(PATCH.first):  # whose converter wants queries as long as the keys
        return [Case("a decode step with groups", _step, samples, may_fall_back=True)]
    return [
        Case("a decode step with groups", _step, samples),
        Case("its cache is not repeated", _step_as_exported, samples, inspect=_repeats_nothing),
    ]
