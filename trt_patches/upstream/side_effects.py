"""The calls in traced graphs that give no result, and what autocast acts on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.node import _side_effectful_functions

from .pytorch import OpOverload

ASSERT: Any = torch._assert
ASSERT_LATER: Any = torch._assert_async
CHECK: Any = torch._check
SET_GRAD_MODE: Any = torch._C._set_grad_enabled


def keeping_calls(op: OpOverload) -> Callable[[Any, Any], Any]:
    """A step around an entry point, inside which no call of the operator counts as dead code."""

    def step(proceed: Any, call: Any) -> Any:
        added = {op} - _side_effectful_functions
        _side_effectful_functions.update(added)
        try:
            return proceed(call)
        finally:
            _side_effectful_functions.difference_update(added)

    return step


def follows_autocast(op: Any) -> bool:
    """Whether autocast may change it. A composite operator calls others, which it may change."""
    keys = "AutocastCUDA", "AutocastCPU", "CompositeImplicitAutograd"
    if not isinstance(op, OpOverload) or op.is_view or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
