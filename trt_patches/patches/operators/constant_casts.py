"""Lets the upstream converters cast an operand that constant folding has made a weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Half-precision attention with a constant bias, as windowed attention has, crashes.",
    fix="Adds the constant to the network before casting it.",
    last="2.13",
    symptoms=("add_cast(): incompatible function arguments",),
)


def _cast(
    inner: Callable[..., Any],
    ctx: Any,
    input_val: Any,
    dtype: Any,
    name: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not isinstance(input_val, trt.ITensor):
        compilation.note(__name__)
        input_val = upstream.hook("constant")(ctx, input_val, f"{name}_uncast")
    return inner(ctx, input_val, dtype, name, *args, **kwargs)


def install(edits: Edits) -> None:
    upstream.hook("constant")
    edits.intercept(upstream.hook("cast"), _cast)


def _biased(x: torch.Tensor) -> torch.Tensor:
    bias = torch.arange(256, device=x.device).view(1, 1, 16, 16).sin().half()
    return F.scaled_dot_product_attention(x, x, x, bias)


def cases() -> list[Case]:
    samples = [(torch.randn(2, 2, 16, 32).half(),)]
    layer = {"use_fp32_acc": False}  # or there is no attention layer
    return [Case("attention with a constant bias", _biased, samples, options=layer)]
