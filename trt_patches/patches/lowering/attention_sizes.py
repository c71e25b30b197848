"""Keeps sizes symbolic where Torch-TensorRT traces attention into products and a softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.export import Dim

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import enable_python_dispatcher

PATCH = Patch(
    fault="Float32 attention with a mask fixes every dynamic size to the example's.",
    fix="Traces its decomposition with the sizes left symbolic.",
    first="2.15",
)


def _inline(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The C++ matmul reads each size as a number, which fixes it to the example's for good."""
    compilation.note(__name__)
    with enable_python_dispatcher():
        return inner(*args, **kwargs)


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("inline_attention"), _inline)


def cases() -> list[Case]:
    padding = (torch.arange(16) < torch.tensor([[16], [9]]))[:, None, None]
    return [
        Case(
            "masked attention, dynamic",
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
            [(torch.randn(n, 4, 16, 32), padding.repeat(2, 1, 16, 1)[:n]) for n in (2, 3)],
            ({0: Dim("batch", min=2, max=8)},) * 2,
            {"attn_bias_is_causal": False},
            may_fall_back=True,
        )
    ]
