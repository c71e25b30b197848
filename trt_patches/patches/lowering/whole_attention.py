"""Hands half-precision attention to its converter whole, as releases after 2.11 do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim

from trt_patches.fx.nodes import known_equal
from trt_patches.network import HALVES
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions

PATCH = Patch(
    fault="Half-precision attention, once traced to one of PyTorch's kernels, can give an "
    "engine that does not launch.",
    fix="Converts attention as one operator, as later releases do.",
    last="2.11",
)


def _converter_takes(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *_: Any, **rest: Any
) -> bool:
    alike = known_equal(query.shape, key.shape) and known_equal(query.shape, value.shape)
    ranks = {part.dim() for part in (query, attn_mask) if part is not None}
    return alike and ranks == {4} and query.dtype in HALVES and not rest.get("enable_gqa")


def _unless_taken(stock: Callable[..., Any] | None) -> Callable[..., Any] | None:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        assert stock is not None
        return NotImplemented if _converter_takes(*args, **kwargs) else stock(*args, **kwargs)

    return stock and decompose


def install(edits: Edits) -> None:
    change_decompositions(
        edits, {torch.ops.aten.scaled_dot_product_attention.default: _unless_taken}
    )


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
        )
    ]
