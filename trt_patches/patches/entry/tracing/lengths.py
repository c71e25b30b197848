"""Keeps `len(x)` dynamic. Python's own `len` makes an int of it, which fixes the size for good."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from trt_patches.errors import package_of
from trt_patches.fx.nodes import is_dynamic
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits

Result = TypeVar("Result")


class _StartAgain(BaseException):
    """The model's own `except Exception` must not catch it."""


def _length(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


class Lengths:
    """Each Python module that measures such a tensor has a `len` of its own during a trace.

    The builtin stays as it is, since PyTorch's tracers recognize it by its identity.
    """

    def __init__(self) -> None:
        self._scopes: list[dict[str, Any]] = []

    def kept_in(self, trace: Callable[[], Result]) -> Result:
        stock = torch.Tensor.__len__

        def measure(tensor: torch.Tensor) -> int:
            frame = sys._getframe(1)
            is_new = "len" not in frame.f_globals and package_of(frame) != "torch"
            if is_new and is_dynamic(tensor.shape[:1]):
                self._scopes.append(frame.f_globals)
                raise _StartAgain
            return int(stock(tensor))

        while True:
            with Edits() as edits:
                edits.set(torch.Tensor, "__len__", measure)
                for scope in self._scopes:
                    scope["len"] = _length
                    edits.callback(scope.pop, "len")
                try:
                    return trace()
                except _StartAgain:
                    compilation.note(__name__)
