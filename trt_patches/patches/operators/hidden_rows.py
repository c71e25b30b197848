"""Float32 attention in which the mask hides every key from some query, as padding can."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches.conversion.register import current_net
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import packet_of
from trt_patches.network import as_tensor, where, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt, change_decompositions

PATCH = Patch(
    fault="Float32 attention gives NaN for a query whose keys are all masked, and the next layer "
    "spreads it to the real tokens.",
    fix="Returns 0 for such a query, as PyTorch does.",
    last="2.14",
)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    is_wide = args[0].dtype in (trt.float32, torch.float32)
    if not is_wide or not isinstance(args[3], (trt.ITensor, torch.Tensor)):
        return convert(args)
    compilation.note(__name__)
    net = current_net("hidden")
    mask = as_tensor(net, args[3]).with_rank(4)
    if mask.dtype == torch.bool:
        blind = mask.cast(torch.int32).max(3).equals(0)
        mask = mask | blind
    else:
        blind = mask.max(3).equals(-math.inf)
        mask = where(~blind, mask, 0)
    results = convert((*args[:3], mask.raw, *args[4:]))
    first, *rest = results if isinstance(results, (tuple, list)) else [results]
    first = where(~blind, wrap(net, first), 0).raw
    return (first, *rest) if rest else first


def _around(stock: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """For a release or an option that spells attention out."""

    def decompose(q: Any, k: Any, v: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        assert stock is not None
        result = stock(q, k, v, attn_mask, *args, **kwargs)
        if attn_mask is None or q.dtype != torch.float32 or result is NotImplemented:
            return result
        seen = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
        return torch.where(seen.any(-1, keepdim=True), result, 0)

    return stock and decompose


def install(edits: Edits) -> None:
    change_decompositions(edits, {torch.ops.aten.scaled_dot_product_attention.default: _around})
    adapt(edits, lambda node: packet_of(node) in ATTENTION and len(node.args) > 3, _adapt)


def cases() -> list[Case]:
    mask = torch.ones(16, 16, dtype=torch.bool).tril() & (torch.arange(16) > 2)
    return [
        Case(
            "attention to nothing but padding",
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
            [(torch.randn(2, 4, 16, 32), mask[None, None])],
        )
    ]
