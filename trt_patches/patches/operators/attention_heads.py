"""Restores static sizes for the attention layer, which needs its operands to agree on them."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches.conversion.static import with_static_sizes
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import packet_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, batch_and_length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt

PATCH = Patch(
    fault="With dynamic sizes, attention fails the build if a size of the query, key or value was "
    "written as -1, as the number of heads often is.",
    fix="Gives TensorRT the sizes that PyTorch recorded.",
    symptoms=("Key and Value must have the same shape",),
)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    known = list(map(with_static_sizes, ("query", "key", "value"), args, node.args))
    compilation.note(__name__, any(map(operator.is_not, known, args)))
    return convert((*known, *args[3:]))


def install(edits: Edits) -> None:
    adapt(edits, lambda node: packet_of(node) in ATTENTION, _adapt)


def _infer_heads(ids: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    query, key = (x.view(*ids.shape, heads, 32).transpose(1, 2) for heads in (-1, 4))
    return F.scaled_dot_product_attention(query, key, query, is_causal=True)


def cases() -> list[Case]:
    return [
        Case(
            "attention over -1 heads",
            _infer_heads,
            [(torch.randn(sizes), torch.randn(*sizes, 128).half()) for sizes in ((2, 7), (5, 3))],
            batch_and_length() * 2,
            {"use_fp32_acc": False},  # or there is no attention layer
        )
    ]
