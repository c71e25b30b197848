"""Checks that run before each call of a compiled module."""

from __future__ import annotations

from typing import Any


class PreHook:
    """A pickled module must load without this library. It drops its hooks then anyway."""

    def __reduce__(self) -> Any:
        return object, ()


class SharedHook(PreHook):
    """It holds nothing of a module's own, so a deep copy of the module keeps the same one."""

    def __deepcopy__(self, memo: Any) -> SharedHook:
        return self


class StateHook(SharedHook):
    """It checks more than a call's inputs, so it also runs before a CUDA graph is replayed."""

    def __call__(self, module: Any, args: Any) -> None:
        raise NotImplementedError
