"""F.interpolate with PyTorch's coordinates, one axis at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches.conversion.limits import largest_size
from trt_patches.conversion.register import Call, register
from trt_patches.conversion.windows import suits_the_resize_layer
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import bounds, is_dynamic, known_equal, value_of
from trt_patches.network import Size, Tensor, constant, iota, lowest, maximum, scalar, take, where
from trt_patches.patching.case import Case, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import decompose_first

PATCH = Patch(
    fault="Resizing to a dynamic size crashes, and a scale factor that gives a fractional size "
    "samples different positions than PyTorch does, or resamples an image that keeps its size. "
    "Antialiasing runs in PyTorch.",
    fix="Computes PyTorch's coordinates, and gathers and blends along each axis.",
    symptoms=("int() argument must be a string, a bytes-like object or a real number, not",),
)

_CUBIC = -0.75
_FRACTION_BITS = 40
_LONGEST = 4096  # side of an image that is resized with antialiasing


def _ratio(x: Tensor, a: Size, b: Size) -> Tensor:
    """`a / b` as a correctly rounded float32.

    An engine's division can be slightly off, which can pick the wrong pixel.
    """
    if isinstance(a, int) and isinstance(b, int):
        return scalar(x.net, a / b, torch.float32)
    wide, divisor = (
        scalar(x.net, a, torch.int64) * (1 << _FRACTION_BITS),
        scalar(x.net, b, torch.int64),
    )
    sticky = (wide % divisor).at_most(1)
    return (wide // divisor * 2 + sticky).cast(torch.float32) * math.ldexp(1, -_FRACTION_BITS - 1)


def _count(size: Size, factor: float) -> Size:
    exact = Fraction(factor).limit_denominator(2**20)
    return (
        int(size * factor) if isinstance(size, int) else size * exact.numerator // exact.denominator
    )


def _tap(x: Tensor, axis: int, place: Tensor) -> Tensor:
    return take(x, axis, place.cast(torch.int32).at_most(x.shape[axis] - 1).at_least(0))


def _nearest(x: Tensor, axis: int, number: Tensor, scale: Tensor, aligned: bool) -> Tensor:
    return _tap(x, axis, (number * scale).unary("FLOOR"))


def _linear(x: Tensor, axis: int, number: Tensor, scale: Tensor, aligned: bool) -> Tensor:
    source = number * scale if aligned else ((number + 0.5) * scale - 0.5).at_least(0)
    below = source.unary("FLOOR")
    part, x = (source - below).along(axis, x.rank), x.cast(torch.float32)
    return _tap(x, axis, below) * (-part + 1) + _tap(x, axis, below + 1) * part


def _cubic(x: Tensor, axis: int, number: Tensor, scale: Tensor, aligned: bool) -> Tensor:
    source = number * scale if aligned else (number + 0.5) * scale - 0.5
    below, terms = source.unary("FLOOR"), []
    for offset in range(-1, 3):
        far = (source - below - offset).unary("ABS").along(axis, x.rank)
        if offset in (0, 1):
            weight = (far * (_CUBIC + 2) - (_CUBIC + 3)) * far * far + 1
        else:
            weight = (((far - 5) * far + 8) * far - 4) * _CUBIC
        terms.append(_tap(x.cast(torch.float32), axis, below + offset) * weight)
    return functools.reduce(operator.add, terms)


def _step(x: Tensor, factor: float, deciding: Sequence[tuple[Size, float]]) -> Tensor:
    """The distance between samples. It is 1 if the `deciding` sizes all survive their factors."""
    step = scalar(x.net, 1 / factor, torch.float32)
    least = [(max(int(lowest(size)), 1), f) for size, f in deciding]
    if factor == 1 or not least or any(_count(size, f) != size for size, f in least):
        return step
    growth = sum(_count(size, f) - size for size, f in deciding)
    if isinstance(growth, int):
        return step if growth else scalar(x.net, 1, torch.float32)
    return where(scalar(x.net, growth, torch.int64) > 0, step, 1)


def resize(
    sample: Callable[..., Tensor],
    call: Call,
    x: Tensor,
    output_size: Sequence[Size] | None,
    *rest: Any,
) -> Tensor:
    """`rest` is `align_corners`, where the operator has it, and `scale_factors`.

    On CUDA, the blending modes copy if every axis keeps its size. `nearest` copies each such axis
    in two dimensions, and none in one or three.
    """
    aligned, factors = bool(rest[:-1] and rest[0]), rest[-1]
    scaled = list(zip(x.shape[2:], factors or (), strict=False))
    for axis in reversed(range(2, x.rank)):
        size = x.shape[axis]
        count = output_size[axis - 2] if output_size else _count(size, factors[axis - 2])
        if aligned:
            scale = _ratio(x, size - 1, maximum(count - 1, 1))
        elif factors:
            own = [scaled[axis - 2]] if x.rank == 4 else []
            scale = _step(x, factors[axis - 2], own if sample is _nearest else scaled)
        else:
            scale = _ratio(x, size, count)
        x = sample(x, axis, iota(call.net, count).cast(torch.float32), scale, aligned)
    return x


def _nearest_exact(x: torch.Tensor, output_size: Any, factors: Sequence[float] | None) -> Any:
    """PyTorch's decomposition resamples an axis that keeps its size, which CUDA copies."""
    axes = list(zip((2, 3), factors or (), strict=False))
    if not all(isinstance(factor, (int, float)) for _, factor in axes):
        return NotImplemented
    if not any(0 < (f - 1) * max(bounds(x.shape[axis])[0], 1) < 1 for axis, f in axes):
        return NotImplemented
    for axis, factor in axes:
        size = x.shape[axis]
        count = size if factor == 1 else torch.sym_int(size * factor)
        number = torch.arange(count, device=x.device)
        places = ((number + 0.5) * (1 / factor)).long().clamp(max=size - 1)
        x = x.index_select(axis, torch.where(number.new_full((), count) == size, number, places))
    return x


def antialiased(
    call: Call, x: Tensor, output_size: Sequence[int], aligned: bool, *scales: float | None
) -> Tensor:
    """PyTorch's own weights along each axis are read off its result for an identity matrix."""
    shape, x = value_of(call.node.args[0]).shape, x.cast(torch.float32)
    for axis, count, scale in zip((2, 3), output_size, (*scales, None, None), strict=False):
        # The identity's other axis has two entries, since PyTorch mistreats a width of 1.
        eye = torch.eye(int(shape[axis]), device="cpu")[None, :, None].repeat(1, 1, 2, 1)
        resized = call.node.target(eye, [2, count], aligned, None, scale)  # type: ignore[operator]
        weights = resized[0, :, 0].T
        places = weights.abs().topk(max(int(weights.count_nonzero(1).max()), 1)).indices
        taps = take(x, axis, constant(call.net, places.int()))
        shares = constant(call.net, weights.gather(1, places)).along(axis, taps.rank)
        terms = where(~shares.equals(0), taps * shares, 0)  # a spare tap may have read a NaN
        x = terms.sum(axis + 1).flatten(axis, axis + 2)
    return x


def _cannot_antialias(node: Node, settings: Any) -> str | None:
    x, size = value_of(node.args[:2])
    if not x.is_floating_point():
        return "it resizes integers"
    if not is_dynamic(size) and size[-1] == 1:
        return "PyTorch's own kernels disagree at a width of 1"
    axes = zip(x.shape[2:], size, node.args[3:], strict=False)
    if not node.args[2] and any(known_equal(a, b) and f not in (None, 1) for a, b, f in axes):
        return "PyTorch's own kernels disagree where a scaled axis keeps its size"
    is_fixed = not is_dynamic([*x.shape[2:], *size]) and not node.kwargs
    return None if is_fixed and max(x.shape[2:]) <= _LONGEST else "its images are dynamic or huge"


def _declines(node: Node, settings: Any) -> str | None:
    x, *_, factors = value_of(node.args)
    if not x.is_floating_point():
        return "it resizes integers"
    for size, factor in zip(x.shape[2:], factors or (), strict=False):
        if not isinstance(factor, (int, float)):
            return "its scale is known only at run time"
        if is_dynamic(size) and not _rounds_alike(max(largest_size(size), 2**16), factor):
            return "its size depends on rounding in float64"
    return None


def _rounds_alike(most: float, factor: float) -> bool:
    exact, sizes = Fraction(factor).limit_denominator(2**20), np.arange(int(most) + 1)
    return bool(np.all(np.floor(sizes * factor) == sizes * exact.numerator // exact.denominator))


def install(edits: Edits) -> None:
    decompose_first(edits, {torch.ops.aten._upsample_nearest_exact2d.vec: _nearest_exact})
    for op in overloads("_upsample_bilinear2d_aa _upsample_bicubic2d_aa"):
        register(edits, op, antialiased, _cannot_antialias)
    for names, sample in {
        "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": _nearest,
        "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec": _linear,
        "upsample_bicubic2d.vec": _cubic,
    }.items():
        for op in overloads(names):
            register(
                edits,
                op,
                functools.partial(resize, sample),
                _declines,
                stock=suits_the_resize_layer,
            )


def cases() -> list[Case]:
    return [
        Case(
            "resizing to a dynamic size",
            lambda x: F.interpolate(x[None, :, :, ::2], size=x.shape[1:], mode="bilinear"),
            grids(),
            batch_and_length(),
        )
    ]
