"""Hands half-precision attention to its converter whole, as releases after 2.11 do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trt_patches.fx.nodes import known_equal
from trt_patches.network import HALVES
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import change_decompositions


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
