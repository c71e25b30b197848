"""Arithmetic on an empty tensor, such as a slice that selects nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import upstream
from ..edits import Edits
from ..upstream import interpreter


def _broadcast(
    inner: Callable[..., Any], ctx: Any, target: Any, ir: Any, name: str, *pair: Any
) -> Any:
    """The stock code takes the greater size, which is wrong for 0 and 1. The layer manages."""
    if not any(0 in tuple(raw.shape) for raw in pair):
        return inner(ctx, target, ir, name, *pair)
    net = interpreter.network(interpreter.current(), name)
    rank = max(len(raw.shape) for raw in pair)
    return tuple(net.wrap(raw).with_rank(rank).raw for raw in pair)


def install(edits: Edits) -> None:
    interpreter.observe(edits)
    edits.intercept(upstream.hook("broadcast"), _broadcast)
