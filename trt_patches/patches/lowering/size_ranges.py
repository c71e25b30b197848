"""Keeps the exported ranges of sizes while Torch-TensorRT traces the program again.

To lay out an example tensor, PyTorch asks whether a slice's length is 0, or above 1, and narrows
the ranges to the answer. The engine's profile is then read from them. Those answers decide only
strides and storage, never which operators are traced, so they need not be kept.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from trt_patches import upstream
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter
from trt_patches.upstream import entries

PATCH = Patch(
    fault="Writing to a slice, as in `y[:, 1:] = 0`, narrows the exported range of a size, so"
    " the engine refuses inputs for which the slice is short.",
    fix="Discards the assumptions that tracing makes only to choose memory layouts.",
)

Inner = Callable[..., Any]
aten = torch.ops.aten
_SHAPED_AS_THEIR_TARGET = (aten.copy, aten.copy_, aten.fill, aten.slice_scatter)
_LAYING_OUT = ("functional_tensor", "elementwise_layout")


class _Trace:
    """Acts only on the thread that compiles."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._sizes: ShapeEnv | None = None

    def dispatch(self, inner: Inner, mode: Any, op: Any, *args: Any, **kw: Any) -> Any:
        if threading.get_ident() == self._thread:
            self._sizes = mode.shape_env
        if getattr(op, "overloadpacket", None) in _SHAPED_AS_THEIR_TARGET:
            return self.without_guards(inner, mode, op, *args, **kw)
        return inner(mode, op, *args, **kw)

    def without_guards(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        if self._sizes is None or threading.get_ident() != self._thread:
            return inner(*args, **kwargs)
        with self._sizes.suppress_guards():
            return inner(*args, **kwargs)


def _compile(proceed: Proceed, call: Arguments) -> Any:
    trace = _Trace()
    with Edits() as edits:
        edits.intercept(upstream.hook("fake_dispatch"), trace.dispatch)
        for name in _LAYING_OUT:
            edits.intercept(upstream.hook(name), trace.without_guards)
        return proceed(call)


def install(edits: Edits) -> None:
    for name in ("fake_dispatch", *_LAYING_OUT):
        upstream.hook(name)
    enter(edits, entries.DYNAMO, _compile)


def _fill_tail(x: torch.Tensor) -> torch.Tensor:
    y = x * 2
    y[:, 1::3] = 7
    y[1:].mul_(x[:-1])
    return y


def cases() -> list[Case]:
    samples = [(torch.randn(shape),) for shape in ((3, 9), (2, 2))]
    sizes = (dict.fromkeys((0, 1), torch.export.Dim.AUTO(max=16)),)
    return [Case("y[1:] = 1, at the least size", _fill_tail, samples, sizes)]
