"""Attends with a group's queries stacked, instead of repeating its keys and values for each."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.attention import attend, summed_in_float32
from trt_patches.conversion.register import Call, register
from trt_patches.fx.attention import attention_at, regrouped, scale_of
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import bounds, example_size, is_dynamic, known_equal, tensors_of, value_of
from trt_patches.network import Tensor
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes

PATCH = Patch(
    fault="A decode step with grouped-query attention copies the whole cache for each head of a "
    "group.",
    fix="For up to 16 tokens, or a range of them that starts there and reads a static cache, "
    "stacks the heads of a group as the rows of one query. A single token still accumulates in "
    "float32.",
)

aten = torch.ops.aten
_ATTEND = aten.scaled_dot_product_attention.default
_MOST_TOKENS = 16  # beyond, the repeat is small beside the attention, and the mask would grow
_ONE_TOKEN = "trt_patches_one_token"  # in a node's meta: its query had one row before the stacking


def _check(node: Node) -> Match | None:
    found = attention_at(node)
    if not found or found.heads == found.groups:
        return None
    least, most = bounds(tokens := value_of(found.query).shape[2])
    reads_a_cache = not is_dynamic(value_of(found.key).shape[2])  # if the tokens have a range
    if (least if reads_a_cache else most) > _MOST_TOKENS:
        return None
    node.meta[_ONE_TOKEN] = known_equal(tokens, 1)  # the new nodes inherit it
    operands = found.query, found.key, found.value, found.mask, found.scale
    return Match(*operands, replaces=found.result)


def _stacked_mask(mask: torch.Tensor, query: torch.Tensor, groups: int) -> torch.Tensor:
    while mask.dim() < 4:
        mask = mask.unsqueeze(0)
    if known_equal(mask.shape[1:3], (1, 1)):
        return mask
    batch, heads, _, length = mask.shape
    group, groups = int(query.shape[1]) // groups, 1 if heads == 1 else groups
    return regrouped(mask.expand(batch, groups * group, query.shape[2], length), groups)


def _stacked(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
) -> torch.Tensor:
    groups = int(k.shape[1])
    masks: Any = [] if mask is None else [_stacked_mask(mask, q, groups)]
    scaled: dict[str, Any] = {} if scale is None else {"scale": scale}
    attended: torch.Tensor = _ATTEND(regrouped(q, groups), k, v, *masks, **scaled)
    return attended.reshape(q.shape)


RULE = Rule(calls_of(ATTENTION), _check, _stacked, Purpose.SPEED)


def _loses_digits(node: Node) -> bool:
    """TensorRT-RTX's attention layer accumulates in fp16, unless the query has a single row."""
    is_half = value_of(node).dtype == torch.float16
    return bool(node.meta.get(_ONE_TOKEN)) and is_half and upstream.is_rtx()


def one_token(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *, scale: float | None = None
) -> Tensor:
    scale = scale_of(call.node.all_input_nodes[0], scale)
    return attend(q, k, v, mask, scale, summed_in_float32)


def install(edits: Edits) -> None:
    register(edits, _ATTEND, one_token, takes=_loses_digits)
    rewrite(edits, route.NORMALIZE, RULE)


def _step(query: torch.Tensor, cache: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    repeated = cache.repeat_interleave(4, 1)
    return F.scaled_dot_product_attention(query, repeated, repeated, mask)


def _step_as_exported(query: torch.Tensor, cache: torch.Tensor, mask: torch.Tensor) -> Any:
    repeated = cache.repeat_interleave(4, 1)
    return _ATTEND(query, repeated, repeated, mask)


def _repeats_nothing(case: Case, compile: Compile) -> str | None:
    largest = map(example_size, tensors_of(lowered_nodes(case, compile)))
    return "the cache is repeated" if max(largest) > case.samples[0][1].numel() else None


def cases() -> list[Case]:
    sample = torch.randn(2, 8, 1, 32).half(), torch.randn(2, 2, 64, 32).half()
    samples = [(*sample, (torch.arange(64) < 40)[None])]
    return [
        Case("a decode step with groups", _step, samples),
        Case("its cache is not repeated", _step_as_exported, samples, inspect=_repeats_nothing),
    ]
