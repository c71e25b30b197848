"""Keeps torch.compile from treating a number that can change as a constant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import guard_on_value

PATCH = Patch(
    fault="Under torch.compile, a Python float that varies, or a captured `.item()` of an input, a "
    "buffer or a parameter, is frozen at one value.",
    fix="Recompiles when the float changes, and reads `.item()` at each call.",
    first="2.12",
)


def _constant(inner: Callable[..., Any], origin: Node, *args: Any, **kwargs: Any) -> Any:
    """The tensor whose `.item()` may be folded, or None."""
    value, argument = inner(origin, *args, **kwargs), origin.meta.get("grapharg")
    if argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor:
        # Dynamo passes a Python float this way. Have it compile again for another value.
        compilation.note(__name__)
        guard_on_value(argument.source)
        return value
    is_constant = origin.op == "get_attr"
    compilation.note(__name__, value is not None and not is_constant)
    return value if is_constant else None


def not_needed() -> str | None:
    return None if upstream.has("item_source") else "this build folds no `.item()`"


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("item_source"), _constant)


def cases() -> list[Case]:
    return [
        Case(
            "a Python float that changes",
            lambda x, temperature: (x / temperature).relu(),
            [(torch.ones(3), t) for t in (0.5, 2.0, 0.25, 4.0)],
            frontend="torch.compile",
        )
    ]
