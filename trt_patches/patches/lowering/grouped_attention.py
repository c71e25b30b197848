"""Attends with a group's queries stacked, instead of repeating its keys and values for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.attention import attend, summed_in_float32
from trt_patches.conversion.register import Call, register
from trt_patches.fx.attention import Attention, attention_at, scale_of
from trt_patches.fx.emit import emit, erase_unread, regrouped, reshaped, sizes_of
from trt_patches.fx.nodes import bounds, example_size, known_equal, tensors_of, value_of
from trt_patches.network import Tensor
from trt_patches.patching import journal
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.calls import lowering_settings
from trt_patches.upstream.partitioning import is_named_for_pytorch

PATCH = Patch(
    fault="A decode step with grouped-query attention copies the whole cache for each head of a "
    "group.",
    fix="For up to 16 tokens, makes the heads of a group the rows of one query. One token keeps "
    "its float32 sums.",
    first="2.12",
)

aten = torch.ops.aten
_ATTEND = aten.scaled_dot_product_attention.default
_MOST_TOKENS = 16  # beyond, the repeat is small beside the attention, and the mask would grow
_ONE_TOKEN = "trt_patches_one_token"  # in a node's meta: its query had one row before the stacking


def _stacked_mask(mask: Node, attention: Attention) -> Node:
    while value_of(mask).dim() < 4:
        mask = emit(mask, aten.unsqueeze.default, mask, 0)
    if known_equal(value_of(mask).shape[1:3], (1, 1)):
        return mask
    batch, heads, _, length = sizes_of(mask)
    groups = 1 if heads == 1 else attention.groups
    group, rows = attention.heads // attention.groups, sizes_of(attention.query)[2]
    shape = [batch, groups * group, rows, length]
    return regrouped(emit(mask, aten.expand.default, mask, shape), groups)


def _fold(node: Node, attention: Attention) -> None:
    with node.graph.inserting_before(node):
        query = regrouped(attention.query, attention.groups)
        masks = [_stacked_mask(attention.mask, attention)] if attention.mask else []
        scaled = {} if attention.scale is None else {"scale": attention.scale}
        operands = query, attention.key, attention.value, *masks
        attended = emit(attention.result, _ATTEND, *operands, **scaled)
        attention.replace(reshaped(attended, *sizes_of(attention.query)))
        attended.meta[_ONE_TOKEN] = known_equal(value_of(attention.query).shape[2], 1)


def _loses_digits(node: Node) -> bool:
    """TensorRT-RTX's attention layer adds up in float16, unless the query has a single row."""
    is_half = value_of(node).dtype == torch.float16
    return bool(node.meta.get(_ONE_TOKEN)) and is_half and upstream.is_rtx()


def one_token(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *, scale: float | None = None
) -> Tensor:
    scale = scale_of(call.node.all_input_nodes[0], scale)
    return attend(q, k, v, mask, scale, summed_in_float32)


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    settings = lowering_settings(args, kwargs)
    for node in list(gm.graph.nodes):
        found = attention_at(node)
        if found and found.heads > found.groups and not is_named_for_pytorch(node, settings):
            if bounds(value_of(found.query).shape[2])[1] <= _MOST_TOKENS:
                journal.note(__name__)
                _fold(node, found)
                erase_unread(node)
    return inner(gm, *args, **kwargs)


def install(edits: Edits) -> None:
    register(edits, _ATTEND, one_token, takes=_loses_digits)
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
