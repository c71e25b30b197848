"""Keeps torch.compile from taking a number that can change for a constant."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch.fx import Node

from trt_patches import upstream
from trt_patches.patching.edits import Edits


def _constant(inner: Callable[..., Any], origin: Node, *args: Any, **kwargs: Any) -> Any:
    """The tensor whose `.item()` may be folded, or None."""
    value, argument = inner(origin, *args, **kwargs), origin.meta.get("grapharg")
    if argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor:
        # Dynamo passes a Python float this way. Have it compile again for another value.
        install_guard(argument.source.make_guard(GuardBuilder.EQUALS_MATCH))
        return value
    return value if origin.op == "get_attr" or isinstance(value, torch.nn.Parameter) else None


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("item_source"), _constant)
