"""Attention with full float32 precision, on a GPU whose kernels have only TF32 precision."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches.conversion.attention import can_be_spelled_out, spelled_out
from trt_patches.conversion.tf32 import exact_product, must_avoid_tf32
from trt_patches.fx.nodes import tensors_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream import interpreter

PATCH = Patch(
    fault="On Hopper, TensorRT-RTX multiplies in TF32 even with `disable_tf32`, which gives "
    "attention an error of several percent where scores are large.",
    fix="With that option on that GPU, computes each of attention's two matrix products as a sum "
    "of three TF32 products.",
    first="2.12",
)


def _is_float32(node: Node) -> bool:
    is_ours = can_be_spelled_out(node) and tensors_of(node)[0].dtype == torch.float32
    return is_ours and must_avoid_tf32(interpreter.current().compilation_settings)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    compilation.note(__name__)
    return spelled_out(args, kwargs, exact_product)


def install(edits: Edits) -> None:
    adapt(edits, _is_float32, _adapt)


def _is_near(case: Case, compile: Compile) -> str | None:
    """Checks the error directly, since `verify` would tolerate TF32."""
    error = (compile(case)(*case.samples[0]) - case.model(*case.samples[0])).abs().max()
    return None if error < 5e-3 else f"it is off by {error:.2g}"


def cases() -> list[Case]:
    return [
        Case(
            "large scores with TF32 disabled",
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
            [tuple(torch.randn(2, 4, 256, 8) * size for size in (10, 10, 0.5))],
            options={"disable_tf32": True},
            needs_gpu=True,
            inspect=_is_near,
        )
    ]
