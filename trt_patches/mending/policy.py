"""Decides when a fault raises an error instead of falling back to PyTorch."""

from __future__ import annotations

from typing import Any

from trt_patches.errors import strict


def must_raise(settings: Any) -> bool:
    return settings.require_full_compilation or settings.pass_through_build_failures or strict()
