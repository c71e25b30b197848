"""aten.where, and through it masked_fill"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.conversion.register import current_net
from trt_patches.fx.nodes import packet_of
from trt_patches.network import wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import observe
from trt_patches.upstream import interpreter

PATCH = Patch(
    fault="`where` and `masked_fill` cut int64 values down to int32, and through 2.13 "
    "bfloat16 values too.",
    fix="Selects in PyTorch's type.",
)

_NARROWED = {torch.int64, torch.bfloat16}


def _promote(inner: Callable[..., Any], ctx: Any, lhs: Any, rhs: Any, name: str) -> Any:
    """The upstream rule promotes to int32 every type that it does not recognize as a float."""
    if packet_of(interpreter.current_node()) is torch.ops.aten.where:
        net = current_net("promote")
        a, b = wrap(net, lhs), wrap(net, rhs)
        if a.is_held and b.is_held and _NARROWED & {a.dtype, b.dtype}:
            compilation.note(__name__)
            dtype = torch.promote_types(a.dtype, b.dtype)
            return a.cast(dtype).raw, b.cast(dtype).raw
    return inner(ctx, lhs, rhs, name)


def install(edits: Edits) -> None:
    observe(edits)
    edits.intercept(upstream.hook("promote_choices"), _promote)


def cases() -> list[Case]:
    return [
        Case(
            "masked_fill of large integers",
            lambda x: x.masked_fill(x < 0, 2**62),
            [(torch.tensor([2**40, -1, 1]),)],
        )
    ]
