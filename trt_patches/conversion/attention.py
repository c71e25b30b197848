"""Attention as two products and a softmax, for where TensorRT's attention layer will not do."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.attention import only_result, scale_of
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import arguments, is_dynamic, known_equal, packet_of, tensors_of, value_of
from trt_patches.network import Tensor, iota, same, where
from trt_patches.upstream import interpreter
from trt_patches.upstream.pytorch import by_schema

from .operands import Operands
from .register import current_net

Product = Callable[[Tensor, Tensor], Tensor]
_OPERANDS = ("query", "key", "value")


def summed_in_float32(a: Tensor, b: Tensor) -> Tensor:
    """A matrix product that accumulates in float32.

    TensorRT reads the casts around an fp16 product as the type to accumulate in.
    """
    if a.dtype != torch.float16:
        return a @ b
    return (a.cast(torch.float32) @ b.cast(torch.float32)).cast(a.dtype)


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, product: Product
) -> Tensor:
    """Computes attention. A row whose keys are all masked is 0.

    In half precision, TensorRT turns these layers into its fused kernel.
    """
    scores = _scores(q, k, scale, product)
    v = v.sized_like((*scores.shape[:2], scores.shape[3], v.shape[3]))
    if mask is None:
        return product(scores.softmax(), v)
    mask = mask.with_rank(4).sized_like(scores.shape)
    if mask.dtype == torch.bool:
        scores, seen = where(mask, scores, -math.inf), mask
    else:
        scores, seen = scores + mask.cast(scores.dtype), ~mask.equals(-math.inf)
    return where(seen.cast(torch.int32).max(3) > 0, product(scores.softmax(), v), 0)


def _scores(q: Tensor, k: Tensor, scale: float, product: Product) -> Tensor:
    """They have the query's type. If that is wider than the keys', TensorRT fuses nothing."""
    q, k = q.sized_like(q.shape), k.sized_like(q.resized(2, k.shape[2]))
    if q.dtype == k.dtype:
        return product(q * scale, k.permute([0, 1, 3, 2]))
    if same(q.shape[2], 1):  # a matrix product would copy the keys to widen them
        return (q * k.cast(q.dtype)).sum(3).permute([0, 1, 3, 2]) * scale
    return (q @ k.cast(q.dtype).permute([0, 1, 3, 2])) * scale


def can_be_spelled_out(node: Node, may_be_fused: bool = True) -> bool:
    if packet_of(node) not in ATTENTION or only_result(node) is None:
        return False
    parts = tensors_of(node.args[:3])
    if len(parts) < 3 or any(part.dim() != 4 for part in parts) or arguments(node)["dropout_p"]:
        return False
    has_static_heads = not any(is_dynamic((part.shape[1], part.shape[3])) for part in parts)
    return has_static_heads and not (may_be_fused and has_a_misread_mask(node))


def has_a_misread_mask(node: Node) -> bool:
    """Whether TensorRT would fuse this causal attention wrongly if it were written as products."""
    if packet_of(node) not in ATTENTION or not arguments(node)["is_causal"]:
        return False
    lengths = [part.shape[-2] for part in tensors_of(node.args[:2])]
    is_misread = upstream.is_rtx() and not upstream.does("causal masks that are not square")
    return is_misread and not known_equal(lengths[0], lengths[-1])


def spelled_out(args: Any, kwargs: Any, product: Product, has_wide_scores: bool = False) -> Any:
    """Converts the current attention node to explicit matrix products and a softmax.

    The node must satisfy `can_be_spelled_out`.
    """
    node, net = interpreter.current_node(), current_net("attention")
    operands, recorded = Operands(net, interpreter.current()), arguments(node)
    given = {
        name: operands.convert(recorded.get(name), value, name)
        for name, value in by_schema(node.target, args, kwargs).items()
    }
    if has_wide_scores:
        given["query"] = given["query"].cast(torch.float32)
    return as_results(node, attention_of(node, given, product).cast(given["value"].dtype).raw)


def as_results(node: Node, first: Any) -> Any:
    """PyTorch's kernels also return statistics, which this node's readers do not use."""
    recorded = value_of(node)
    return first if isinstance(recorded, torch.Tensor) else (first, *[None] * (len(recorded) - 1))


def attention_of(node: Node, given: dict[str, Any], product: Product) -> Tensor:
    """`given` has the node's converted operands, by their names in its schema."""
    recorded = arguments(node)
    q, k, v = (_with_static_sizes(given[name], recorded[name]) for name in _OPERANDS)
    k, v = _for_each_head(k, q), _for_each_head(v, q)
    q = q.broadcast_to(q.resized(0, k.shape[0])) if same(q.shape[0], 1) else q
    mask = given.get("attn_mask", given.get("attn_bias"))
    scale = scale_of(recorded["query"], given.get("scale"))
    if not given.get("is_causal"):
        return attend(q, k, v, mask, scale, product)
    if mask is None:
        scores = _scores(q, k, scale, product)
        v = v.sized_like((*scores.shape[:2], scores.shape[3], v.shape[3]))
        return product(where(_earlier(node, q, k), scores, -math.inf).softmax(), v)
    hidden = False if mask.dtype == torch.bool else -math.inf
    return attend(q, k, v, where(_earlier(node, q, k), mask, hidden), scale, product)


def _with_static_sizes(x: Tensor, source: Node) -> Tensor:
    """After a reshape with -1 beside dynamic sizes, TensorRT no longer knows the head sizes."""
    _, heads, _, width = value_of(source).shape
    return x.reshape((x.shape[0], int(heads), x.shape[2], int(width)))


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    batch, groups, *rest = x.shape
    batch = q.shape[0] if same(batch, 1) else batch
    if same(groups, q.shape[1]):
        return x.broadcast_to((batch, groups, *rest))
    spread = x.unsqueeze(2).broadcast_to((batch, groups, q.shape[1] // groups, *rest))
    return spread.flatten(1, 3)


def _earlier(node: Node, q: Tensor, k: Tensor) -> Tensor:
    """PyTorch's flash kernel aligns the last query with the last key, and the others the first."""
    rows, columns = iota(q.net, q.shape[2]), iota(q.net, k.shape[2])
    if packet_of(node) is torch.ops.aten._scaled_dot_product_flash_attention:
        rows = rows + (k.shape[2] - q.shape[2])
    return ~(columns.along(3, 4) > rows.along(2, 4))
