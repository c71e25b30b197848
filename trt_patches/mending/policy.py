"""When a fault is to be raised or left in place, rather than mended."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from trt_patches.errors import strict

# Why engines go unchecked for now. `locate` and `repair` need to see a fault for themselves.
unchecked: ContextVar[str | None] = ContextVar("unchecked", default=None)


def must_raise(settings: Any) -> bool:
    return settings.require_full_compilation or settings.pass_through_build_failures or strict()
