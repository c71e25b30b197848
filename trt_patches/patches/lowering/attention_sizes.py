"""Keeps sizes symbolic where Torch-TensorRT traces attention into products and a softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dispatch.python import enable_python_dispatcher

from trt_patches import upstream
from trt_patches.patching.edits import Edits


def _inline(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The C++ matmul reads each size as a number, which fixes it to the example's for good."""
    with enable_python_dispatcher():
        return inner(*args, **kwargs)


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("inline_attention"), _inline)
