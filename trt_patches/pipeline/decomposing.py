"""Changes to the table of decompositions that tracing uses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits

from . import route


def change_decompositions(edits: Edits, changes: Mapping[Any, Callable[[Any], Any]]) -> None:
    """Each change maps the upstream decomposition to the new one.

    None leaves the operator whole.
    """
    edits.intercept(upstream.hook("decompositions"), _table)
    route.DECOMPOSE.add(edits, changes)


def _table(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[Any, Any]:
    table = dict(inner(*args, **kwargs))
    for patch, changes, _ in reversed(route.DECOMPOSE.steps):
        for target, change in changes.items():
            if (changed := _noting(patch, change, table.pop(target, None))) is not None:
                table[target] = changed
    return table


def _noting(patch: str, change: Callable[[Any], Any], stock: Any) -> Any:
    """The changed decomposition. It counts as the patch's work unless it hands over to upstream."""
    handed_over = False

    def theirs(*args: Any, **kwargs: Any) -> Any:
        nonlocal handed_over
        result, handed_over = stock(*args, **kwargs), True
        return result

    def decompose(*args: Any, **kwargs: Any) -> Any:
        nonlocal handed_over
        outer, handed_over = handed_over, False  # ours may call the operator again
        result = ours(*args, **kwargs)
        compilation.note(patch, result is not NotImplemented and not handed_over)
        handed_over = outer
        return result

    ours = change(stock and theirs)
    return ours and (stock if ours is theirs else decompose)


def decompose_first(edits: Edits, functions: Mapping[Any, Callable[..., Any]]) -> None:
    """Where one of these returns NotImplemented, the operator is treated as before."""

    def before(function: Callable[..., Any], stock: Callable[..., Any] | None) -> Any:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return stock(*args, **kwargs) if result is NotImplemented and stock else result

        return decompose

    change_decompositions(edits, {op: functools.partial(before, f) for op, f in functions.items()})
