"""Hands attention to its converter whole, as releases after 2.11 do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim
from torch.fx import Node

from trt_patches.conversion import attention
from trt_patches.conversion.register import Call, register
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import is_dynamic, known_equal, tensors_of
from trt_patches.network import HALVES
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions
from trt_patches.upstream.pytorch import by_schema

PATCH = Patch(
    fault="Attention is traced to one of PyTorch's kernels. In half precision that can give an "
    "engine that does not launch, and with fewer queries than keys it runs in PyTorch.",
    fix="Converts attention as one operator, as later releases do, and with matrix products where "
    "the queries and the keys differ in shape.",
    last="2.11",
)


def _converter_takes(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> bool:
    parts = query, key, value
    if any(part.dim() != 4 or is_dynamic(part.shape[1::2]) for part in parts):
        return False
    return known_equal(key.shape[3], value.shape[3])


def _unless_taken(stock: Callable[..., Any] | None) -> Callable[..., Any] | None:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        assert stock is not None
        return NotImplemented if _converter_takes(*args, **kwargs) else stock(*args, **kwargs)

    return stock and decompose


def _suits_the_layer(node: Node) -> bool:
    """Only half precision has a fused kernel, and the layer takes masks with four axes."""
    query, *others = tensors_of(node.args[:4])
    are_alike = all(known_equal(query.shape, other.shape) for other in others[:2])
    return are_alike and query.dtype in HALVES and all(other.dim() == 4 for other in others)


def _with_products(call: Call, *args: Any, **kwargs: Any) -> Any:
    given = by_schema(call.node.target, args, kwargs)
    result = attention.attention_of(call.node, given, attention.summed_in_float32)
    return attention.as_results(call.node, result)


def install(edits: Edits) -> None:
    change_decompositions(
        edits, {torch.ops.aten.scaled_dot_product_attention.default: _unless_taken}
    )
    for kernel in ATTENTION:
        takes = attention.can_be_spelled_out
        register(edits, kernel.default, _with_products, takes=takes, stock=_suits_the_layer)


def _attend(x: torch.Tensor) -> torch.Tensor:
    heads = x.transpose(1, 2)
    mask = (x[:, None, :, :1, 0] < 99).expand(-1, 1, 17, 17)  # as in ViT
    return F.scaled_dot_product_attention(heads, heads, heads, mask, scale=0.2)


def cases() -> list[Case]:
    return [
        Case(
            "attention in half precision",
            _attend,
            [(torch.randn(n, 17, 4, 32).half(),) for n in (2, 1, 8)],
            ({0: Dim("batch", min=1, max=8)},),
            needs_gpu=True,
        ),
        Case(
            "fewer queries than keys",
            lambda q, k: F.scaled_dot_product_attention(q, k, k),
            [(torch.randn(2, 4, 3, 32), torch.randn(2, 4, 8, 32))],
        ),
    ]
