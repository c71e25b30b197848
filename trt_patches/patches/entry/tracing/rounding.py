"""Lets PyTorch see that a size which is padded to a multiple of some number is one.

Models pad a length `n` by `-n % 64`. PyTorch cannot divide that sum by 64, so each reshape into
chunks adds guards and lengthens the expressions, and tracing takes several times as long.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream.pytorch import expression_of


def _is_a_remainder(expression: Any) -> bool:
    return type(expression).__name__ in ("Mod", "PythonMod") and expression.args[1].is_Integer


def _multiple(size: Any, padding: Any) -> int | None:
    """The number to whose next multiple that padding takes the size, if there is one."""
    if not _is_a_remainder(padding) or (step := padding.args[1]) <= 0:
        return None
    dividend = sum(  # a remainder by the same number is congruent to its own dividend
        factor * (term.args[0] if _is_a_remainder(term) and term.args[1] == step else term)
        for term, factor in padding.args[0].as_coefficients_dict().items()
    )
    total = size + dividend
    return int(step) if total.is_Integer and total % step == 0 else None


@contextlib.contextmanager
def to_multiples() -> Iterator[None]:
    """Such a sum is divided and multiplied by that number, which does not change its value.

    The remainder stays in it. PyTorch would solve the guards on a simpler form, and narrow the
    range of the size wherever a layout depends on the number of chunks.
    """
    stock = torch.SymInt.__add__

    def add(first: Any, second: Any) -> Any:
        for size, padding in ((first, second), (second, first)) * isinstance(second, torch.SymInt):
            if step := _multiple(expression_of(size), expression_of(padding)):
                compilation.note(__name__)
                return stock(first, second) // step * step
        return stock(first, second)

    with Edits() as edits:
        edits.set(torch.SymInt, "__add__", add)
        yield
