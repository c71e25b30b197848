"""Pooling that the pooling layer cannot do, one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from trt_patches import upstream
from trt_patches.conversion.limits import MAX_VOLUME, largest_volume
from trt_patches.conversion.reducing import keeping_nans
from trt_patches.conversion.register import Call, register
from trt_patches.conversion.windows import divides_evenly, suits_the_pooling_layer
from trt_patches.fx.families import CONVOLUTIONS, overloads
from trt_patches.fx.nodes import (
    arguments,
    is_dynamic,
    makes_floats,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.network import Size, Tensor, ceil_div, iota, minimum, take, where
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, decompose_first, rewrite, route
from trt_patches.upstream.pytorch import tree_leaves

PATCH = Patch(
    fault="Adaptive pooling is wrong when the sizes do not divide, and fails when they are "
    "dynamic. Unbatched inputs and dynamic channels fail. `ceil_mode`, dilation and a divisor run "
    "in PyTorch. Max pooling drops a NaN. On TensorRT-RTX a very long window reads memory out of "
    "bounds.",
    fix="Gathers each window along an axis and reduces it.",
    symptoms=(
        "Last 2 dimensions can't be dynamic for adaptive_avg_pool2d",
        "Channel dim can't be dynamic for pooling",
        "at least 4 dimensions are required for input",
    ),
    reports=("https://github.com/pytorch/TensorRT/pull/3021",),
)

Ints = int | Sequence[int]
_NANS_PUT_BACK = "trt_patches_nans"  # in a node's meta


@dataclass(frozen=True)
class _Windows:
    """Along one axis. `places` has a row for each window, and `inside` says which of them count."""

    places: Tensor
    inside: Tensor


def _pooled(x: Tensor, axis: int, windows: _Windows, largest: bool) -> Tensor:
    taps = take(x, axis, windows.places.at_most(x.shape[axis] - 1).at_least(0))
    taps = where(windows.inside.along(axis, taps.rank), taps, -math.inf if largest else 0)
    pooled = keeping_nans(Tensor.max, taps, axis + 1) if largest else taps.sum(axis + 1)
    return pooled.reshape(x.resized(axis, windows.places.shape[0]))


def _count(chosen: Tensor, axis: int, rank: int) -> Tensor:
    return chosen.cast(torch.float32).sum(1).flatten().along(axis, rank)


def _sliding(
    x: Tensor, axis: int, kernel: int, step: int, pad: int, gap: int, up: bool
) -> _Windows:
    size = x.shape[axis]
    span = size + 2 * pad - gap * (kernel - 1) - 1
    # Rounding up never adds a window that starts behind the input.
    count = (
        minimum(ceil_div(span, step) + 1, ceil_div(size + pad, step)) if up else span // step + 1
    )
    places = iota(x.net, count).unsqueeze(1) * step - pad + iota(x.net, kernel) * gap
    return _Windows(places, (places > -1) & (places < size))


def _for_each_axis(axes: int, rank: int, *options: Ints) -> Iterator[tuple[int, ...]]:
    lists = ([option] if isinstance(option, int) else list(option) for option in options)
    whole = (values * rank if len(values) == 1 else values for values in lists)
    return zip(range(axes - rank, axes), *whole, strict=True)


def max_pool(
    rank: int,
    call: Call,
    x: Tensor,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Tensor:
    for axis, *shape in _for_each_axis(
        x.rank, rank, kernel_size, stride or kernel_size, padding, dilation
    ):
        kernel, step, pad, gap = shape
        x = _pooled(x, axis, _sliding(x, axis, kernel, step, pad, gap, ceil_mode), True)
    return x


def avg_pool(
    rank: int,
    call: Call,
    x: Tensor,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    x = x.cast(torch.float32)
    for axis, kernel, step, pad in _for_each_axis(
        x.rank, rank, kernel_size, stride or kernel_size, padding
    ):
        windows = _sliding(x, axis, kernel, step, pad, 1, ceil_mode)
        counted = windows.places < x.shape[axis] + pad if count_include_pad else windows.inside
        x = _pooled(x, axis, windows, False)
        x = x if divisor_override else x / _count(counted, axis, x.rank)
    return x / divisor_override if divisor_override else x


def _adaptive(x: Tensor, axis: int, count: Size) -> _Windows:
    size = x.shape[axis]
    number = iota(x.net, count).cast(torch.int64).unsqueeze(1)
    start, stop = number * size // count, ((number + 1) * size + (count - 1)) // count
    places = start + iota(x.net, ceil_div(size, count) + 1).cast(torch.int64)
    return _Windows(places, places < stop)


def adaptive_avg_pool(call: Call, x: Tensor, output_size: Sequence[Size]) -> Tensor:
    x = x.cast(torch.float32)
    for axis, count in enumerate(output_size, x.rank - len(output_size)):
        windows = _adaptive(x, axis, count)
        x = _pooled(x, axis, windows, False) / _count(windows.inside, axis, x.rank)
    return x


def adaptive_max_pool(call: Call, x: Tensor, output_size: Sequence[Size]) -> tuple[Tensor, None]:
    for axis, count in enumerate(output_size, x.rank - len(output_size)):
        x = _pooled(x, axis, _adaptive(x, axis, count), True)
    return x, None


def _reads_only_values(node: Node) -> bool:
    return all(user.args[1:] == (0,) for user in node.users)


def _may_lose_nans(node: Node) -> bool:
    """The pooling layer drops NaN, so it gets only integers and nodes whose NaN we restore."""
    return _NANS_PUT_BACK in node.meta or not any(
        x.is_floating_point() for x in tensors_of(node.args[0])
    )


def _max_pools_beside_convolutions(graph: Graph) -> list[Node]:
    """Convolutions rely on the pooling layer's speed and layout, so those keep the layer."""
    return calls_of(CONVOLUTIONS)(graph) and calls_of(overloads("max_pool2d max_pool3d"))(graph)


def _check(node: Node) -> Match | None:
    x, kernel, stride, padding, dilation, ceil_mode = arguments(node).values()
    rank = 2 if packet_of(node) is torch.ops.aten.max_pool2d else 3
    is_plain = set(tree_leaves(dilation)) == {1} and len(node.all_input_nodes) == 1
    if not (is_plain and makes_floats(x) and suits_the_pooling_layer(rank, node)):
        return None
    node.meta[_NANS_PUT_BACK] = True
    is_rectified = x.target is torch.ops.aten.relu.default
    return Match(node, x, is_rectified, (kernel, stride or kernel, padding, ceil_mode))


def _with_nans(
    pooled: torch.Tensor, x: torch.Tensor, is_rectified: bool, window: Any
) -> torch.Tensor:
    """Restores NaN with an average pool, which propagates it.

    Without a ReLU before it, the average of +inf and -inf would be NaN too.
    """
    average = F.avg_pool2d if x.dim() == 4 else F.avg_pool3d
    return pooled + average(x if is_rectified else x.relu(), *window).neg().relu()


RULE = Rule(_max_pools_beside_convolutions, _check, _with_nans, Purpose.GUARD)


def _max_suits_the_layer(rank: int, node: Node) -> bool:
    return suits_the_pooling_layer(rank, node) and _may_lose_nans(node)


def _without_idle_rounding(
    op: Any,
    rank: int,
    x: torch.Tensor,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    *rest: Any,
) -> Any:
    """Drops `ceil_mode` where the windows fit exactly, so that the pooling layer can be used."""
    if not ceil_mode or is_dynamic(tuple(x.shape[-rank:])):
        return NotImplemented
    options = _for_each_axis(x.dim(), rank, kernel_size, stride or kernel_size, padding)
    if any((x.shape[axis] + 2 * pad - kernel) % step for axis, kernel, step, pad in options):
        return NotImplemented
    return op(x, kernel_size, stride, padding, False, *rest)


def _declines(rank: int, node: Node, settings: Any) -> str | None:
    x, given = value_of(node.args[0]), arguments(node)
    if not x.is_floating_point():
        return "it pools integers"
    if "kernel_size" in given and len(node.all_input_nodes) > 1:
        return "its window is known only at run time"
    kernel = given.get("kernel_size", 3)
    axes = _for_each_axis(rank, rank, kernel, given.get("stride", 1) or kernel)
    taps = max(math.ceil(length / step) for _, length, step in axes)  # of each element
    return "its windows could exceed int32" if largest_volume(x.shape) * taps > MAX_VOLUME else None


def _pooled_size(inner: Callable[..., Any], size: Any, *window: Any) -> Any:
    """With `ceil_mode` PyTorch's formula branches on the size, which would split its range."""
    kernel, before, after, stride, dilation, ceil_mode = window
    is_traced = torch.compiler.is_exporting() or compilation.current().calls
    if not (ceil_mode and is_traced and is_dynamic(size)) or is_dynamic(window):
        return inner(size, *window)
    reach = dilation * (kernel - 1) + 1
    return (size + min(before + after - reach + stride, before) + stride - 1) // stride


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("pooled_size"), _pooled_size)
    rewrite(edits, route.GUARD_LOWERED, RULE)
    for rank in (2, 3):
        largest, mean, adaptive, adaptive_max = overloads(
            f"max_pool{rank}d avg_pool{rank}d _adaptive_avg_pool{rank}d adaptive_max_pool{rank}d"
        )
        suits = functools.partial(suits_the_pooling_layer, rank)
        declines = functools.partial(_declines, rank)
        as_is = functools.partial(_max_suits_the_layer, rank)
        register(edits, largest, functools.partial(max_pool, rank), declines, stock=as_is)
        register(edits, mean, functools.partial(avg_pool, rank), declines, stock=suits)
        register(edits, adaptive, adaptive_avg_pool, declines, stock=divides_evenly)
        register(
            edits,
            adaptive_max,
            adaptive_max_pool,
            declines,
            takes=_reads_only_values,
            stock=_may_lose_nans,
        )
        decompose_first(edits, {mean: functools.partial(_without_idle_rounding, mean, rank)})


def cases() -> list[Case]:
    return [
        Case(
            "adaptive pooling, uneven",
            lambda x: F.adaptive_avg_pool2d(x, (5, 7)),
            [(torch.randn(8, 8, 8),)],
        ),
        Case(
            "pooling with ceil_mode",
            lambda x: F.avg_pool2d(x, 3, 2, 1, True),
            [(torch.randn(1, 2, 8, 8),)],
        ),
    ]
