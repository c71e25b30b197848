"""Reductions of integers, booleans and scalars, and the indices of maxima and minima."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.limits import too_large, unrankable
from trt_patches.conversion.reducing import Dims, axes_of, dropped
from trt_patches.conversion.register import Call, register
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import arguments, known_equal, tensors_of
from trt_patches.network import Tensor, accumulator, iota, where
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch

PATCH = Patch(
    fault="Reductions of integers pass through float32 or int32, those of booleans and scalars "
    "fail, `argmax` and `argmin` miss a NaN and keep a vector's axis, and `max` and `min` with "
    "`dim` run in PyTorch.",
    fix="Reduces in PyTorch's types, and returns the first index of a maximum or minimum.",
)


def reduce(
    how: Callable[..., Tensor],
    call: Call,
    x: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    axes = axes_of(x, dim)
    return dropped(how(x.cast(call.dtype).cast(accumulator(call.dtype)), *axes), axes, keepdim)


def any_(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    axes = [] if dim == [] else axes_of(x, dim)
    count = x.cast(torch.bool).cast(torch.int32).sum(*axes)  # a maximum of nothing is undefined
    return dropped(count, axes, keepdim) > 0


def extreme(
    how: Callable[..., Tensor], call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """The maximum or minimum and its first index. A NaN wins."""
    axes, shape = axes_of(x, dim), x.shape
    flat = x.flatten() if dim is None or not x.rank else x
    axis, flat = axes[0] if dim is not None and axes else 0, flat.cast(accumulator(x.dtype))
    size, place = flat.shape[axis], iota(call.net, flat.shape[axis]).along(axis, flat.rank)
    best = how(flat, axis)
    first = where(flat.equals(best), place, size).min(axis)
    if x.dtype.is_floating_point:
        first_nan = where(flat.unary("ISNAN"), place, size).min(axis)
        best, first = (
            where(first_nan.equals(size), best, math.nan),
            where(first_nan < size, first_nan, first),
        )
    kept = [1 if i in axes else n for i, n in enumerate(shape)]
    return dropped(best.reshape(kept), axes, keepdim), dropped(first.reshape(kept), axes, keepdim)


def _place(how: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Avoids the top-k layer, whose result with a NaN depends on the order of its comparisons."""
    return extreme(how, *args, **kwargs)[1]


def _is_unusual(node: Node) -> bool:
    x, result = tensors_of(node.args[0])[0], tensors_of(node)[0]
    has_one_term = known_equal(x.numel(), result.numel())
    return not x.is_complex() and (
        has_one_term or x.dtype != result.dtype or not x.is_floating_point()
    )


def _too_long(node: Node, settings: Any) -> str | None:
    """Without an axis, the positions run over the whole tensor."""
    return too_large(node) if arguments(node)["dim"] is None else None


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, unrankable)
    for names, how in {
        "sum sum.dim_IntList": Tensor.sum,
        "mean mean.dim": Tensor.mean,
        "prod prod.dim_int": Tensor.prod,
        "amax max": Tensor.max,
        "amin min": Tensor.min,
    }.items():
        for op in overloads(names):
            register(edits, op, functools.partial(reduce, how), takes=_is_unusual, any_volume=True)
    for op in overloads("any any.dim any.dims"):
        register(edits, op, any_, takes=lambda node: True)
    for name, how in (("max", Tensor.max), ("min", Tensor.min)):
        with_place, place = overloads(f"{name}.dim arg{name}")
        register(edits, with_place, functools.partial(extreme, how), any_volume=True)
        register(edits, place, functools.partial(_place, how), _too_long, any_volume=True)


def cases() -> list[Case]:
    large = torch.tensor([[2**40, 2**40 + 1, 3], [2**24 + 1, 2**24, -5]])
    return [
        Case("extremes of large integers", lambda x: (x.argmax(1), *x.min(0), x.sum()), [(large,)]),
        Case("argmax of a vector", lambda x: x[0].argmax(-1), rows()[:1]),
    ]
