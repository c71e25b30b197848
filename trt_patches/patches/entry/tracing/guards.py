"""Exports over the whole of the declared ranges, which PyTorch refuses for any unproven guard."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trt_patches import upstream
from trt_patches.fx.nodes import is_dynamic
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream.pytorch import shape_env_of, tree_leaves

from .ties import Attempt, Ranges, candidates

# Export keeps these whole, and an engine works their shapes out as PyTorch does, or refuses the
# sizes. Not so a slice, a squeeze or a split, whose guards say which shape results.
_WHOLE = re.compile(
    r"scaled_dot_product_attention|multi_head_attention_forward|conv(_transpose)?\dd|linear|matmul"
    r"|bmm|einsum|(batch|group|instance|layer|rms)_norm|reshape|view|(un)?flatten|contiguous"
    r"|(max|avg)_pool\dd|cat|stack|where|_*[ir]?(add|sub|mul|div|truediv)_*"
)
# The answers of these decide only strides.
LAYING_OUT = "elementwise_layout is_contiguous is_dense is_channels_last memory_format".split()


class _AnyKernelAndLayout(TorchFunctionMode):
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._size: Any = None  # any one of this trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._size is None:
            tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
            self._size = next((n for t in tensors for n in t.shape if is_dynamic(n)), None)
        if _WHOLE.fullmatch(name) and not ("pool" in name and _has_ceil_mode(name, args, kwargs)):
            return self.without_guards(func, *args, **kwargs)
        return func(*args, **kwargs)

    def without_guards(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._size is None or threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        with shape_env_of(self._size).suppress_guards():
            return function(*args, **kwargs)


def _has_ceil_mode(name: str, args: Any, kwargs: Any) -> bool:
    return bool(kwargs.get("ceil_mode") or any(args[4 if "avg" in name else 5 :][:1]))


def export_over(attempt: Attempt, leaves: Sequence[Any], ranges: Ranges, strict: Any) -> Any:
    """`attempt` exports with some ranges for `leaves`, the flat inputs."""
    *loose, tied = candidates(attempt, leaves, ranges)
    for chosen in loose:
        with contextlib.suppress(upstream.hook("export_error")):
            program = _export(attempt, chosen, strict)
            compilation.note(__name__)
            return program
    return _export(attempt, tied, strict)


def _export(attempt: Attempt, ranges: Ranges, strict: Any) -> Any:
    try:
        return attempt(ranges)
    except upstream.hook("export_error") as error:
        if strict or "specialized it to be a constant" in str(error):
            raise
    compilation.note(__name__)
    with _AnyKernelAndLayout() as mode, Edits() as edits:
        for name in LAYING_OUT:
            edits.intercept(upstream.hook(name), mode.without_guards)
        return attempt(ranges)
