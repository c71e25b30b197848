"""The calls in traced graphs that give no result, and what autocast acts on."""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops.effects import _get_effect

from .pytorch import OpOverload

ASSERT: Any = torch._assert
ASSERT_LATER: Any = torch._assert_async
SET_GRAD_MODE: Any = torch._C._set_grad_enabled


def has_a_token(op: OpOverload) -> bool:
    """Whether tracing keeps its calls in order by passing a token from one to the next."""
    return _get_effect(op) is not None


def follows_autocast(op: Any) -> bool:
    """Whether autocast may change it. A composite operator calls others, which it may change."""
    keys = "AutocastCUDA", "AutocastCPU", "CompositeImplicitAutograd"
    if not isinstance(op, OpOverload) or op.is_view or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
