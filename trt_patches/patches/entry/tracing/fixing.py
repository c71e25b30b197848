"""The sizes that lowering reads as numbers, so that its graph holds for no others.

PyTorch narrows the range of an input's size for that, but not if the size was computed from it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import sympy

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream.pytorch import keeps_guards

HOOKS = "fix_size", "fix_float"


class Fixed(list[Any]):
    """An equation for each."""

    is_lowered = False


@contextlib.contextmanager
def recorded() -> Iterator[Fixed]:
    fixed, thread = Fixed(), threading.get_ident()

    def read(inner: Any, node: Any, *args: Any) -> Any:
        size, value = node.expr, inner(node, *args)
        if size.free_symbols and threading.get_ident() == thread and not fixed.is_lowered:
            fixed.extend([sympy.Eq(size, value)] * (keeps_guards(node) and not size.is_Symbol))
        return value

    with Edits() as edits, compilation.holding(fixed):
        for name in HOOKS:
            edits.intercept(upstream.hook(name), read)
        yield fixed


def finish() -> list[Any]:
    """To be called once the graph is lowered. What conversion reads is no part of the graph."""
    fixed = compilation.held(Fixed)
    if fixed is None:
        return []
    fixed.is_lowered = True
    return [*dict.fromkeys(fixed)]
