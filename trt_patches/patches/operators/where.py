"""aten.where, and through it masked_fill"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.fx.nodes import packet_of
from trt_patches.patching.edits import Edits
from trt_patches.upstream import interpreter

_NARROWED = {torch.int64, torch.bfloat16}


def _promote(inner: Callable[..., Any], ctx: Any, lhs: Any, rhs: Any, name: str) -> Any:
    """The stock rule makes int32 of whatever it does not know as a float."""
    if packet_of(interpreter.current_node()) is torch.ops.aten.where:
        net = interpreter.network(interpreter.current(), f"{name}_promote")
        a, b = net.wrap(lhs), net.wrap(rhs)
        if a.is_held and b.is_held and _NARROWED & {a.dtype, b.dtype}:
            dtype = torch.promote_types(a.dtype, b.dtype)
            return a.cast(dtype).raw, b.cast(dtype).raw
    return inner(ctx, lhs, rhs, name)


def install(edits: Edits) -> None:
    interpreter.observe(edits)
    edits.intercept(upstream.hook("promote_choices"), _promote)
