"""Arithmetic on an empty tensor, such as a slice that selects nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, current_net, register
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import bounds, known_equal, tensors_of, value_of
from trt_patches.network import Size, Tensor, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Arithmetic on an empty tensor, such as an empty slice, or flipping one fails the build. "
    "A reshape fails if it moves an axis of size 0.",
    fix="Broadcasts and reshapes a size of 0 like any other, and skips the flip.",
    symptoms=("Could not get tensor shape",),
)


def _broadcast(
    inner: Callable[..., Any], ctx: Any, target: Any, ir: Any, name: str, *pair: Any
) -> Any:
    """Upstream broadcasts to the greater size, which is wrong for 0 and 1.

    The layer itself broadcasts those correctly.
    """
    if not any(0 in tuple(raw.shape) for raw in pair):
        return inner(ctx, target, ir, name, *pair)
    compilation.note(__name__)
    net = current_net(name)
    rank = max(len(raw.shape) for raw in pair)
    return tuple(wrap(net, raw).with_rank(rank).raw for raw in pair)


def _prepend_ones(
    inner: Callable[..., Any], ctx: Any, tensor: Any, name: str, num_prepend_ones: int
) -> Any:
    """In the upstream reshape, a size of 0 stands for the input's size at that place."""
    if 0 not in tuple(tensor.shape):
        return inner(ctx, tensor, name, num_prepend_ones)
    compilation.note(__name__)
    empty = wrap(current_net(name), tensor)
    return empty.with_rank(empty.rank + num_prepend_ones).raw


def flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    """Only of an empty tensor."""
    return x


def reshape(call: Call, x: Tensor, size: Sequence[Size]) -> Tensor:
    """Upstream's layer takes a 0 to mean the input's size at that place."""
    return x.reshape(size)


def _may_ask_for_zero(node: Node) -> bool:
    least = [bounds(size)[0] for size in value_of(node.args[1])]
    return min(least, default=1) == 0


def _is_empty(node: Node) -> bool:
    return any(known_equal(size, 0) for t in tensors_of(node) for size in t.shape)


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.flip.default, flip, takes=_is_empty)
    for op in overloads("_reshape_copy reshape view"):
        register(edits, op, reshape, takes=_may_ask_for_zero, any_volume=True)
    edits.intercept(upstream.hook("prepend_ones"), _prepend_ones)
    edits.intercept(upstream.hook("broadcast"), _broadcast)


def cases() -> list[Case]:
    return [
        Case("arithmetic on an empty slice", lambda x: torch.cat([x[4:2] + 1, x * 2]), rows()[:1])
    ]
