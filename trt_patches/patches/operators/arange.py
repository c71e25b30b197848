"""aten.arange, and the arithmetic on sizes beyond int32 that can feed it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, bounds, is_size_arithmetic, value_of
from trt_patches.network import Dim, Size, Tensor, ceil_div, iota, lowest, maximum
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="With symbolic bounds, `arange` gives wrong lengths and types, and fails the build for "
    "fp16, bf16, fractional steps and values beyond int32.",
    fix="Computes the exact length, and computes the values in int64 or float32.",
    symptoms=("Could not get tensor shape",),
    reports=(
        "https://github.com/pytorch/TensorRT/issues/2894",
        "https://github.com/pytorch/TensorRT/issues/4625",
    ),
)

Number = float | Dim
_MAX_DENOMINATOR = 2**20
_MAX_CHECKED = 2**21


def arange(call: Call, start: Number, end: Number, step: Number = 1, **options: Any) -> Tensor:
    whole = not any(isinstance(n, float) and not n.is_integer() for n in (start, step))
    if whole:
        start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    dtype = torch.int64 if whole else torch.float32
    return iota(call.net, _length(start, end, step)).cast(dtype) * step + start


def _length(start: Number, end: Number, step: Number) -> Size:
    """`(end - start) / step` rounded up, in integers: TensorRT has no float64."""
    numbers = (start, end, step)
    if any(isinstance(n, float) for n in numbers) and not any(isinstance(n, Dim) for n in numbers):
        return max(math.ceil((end - start) / step), 0)  # type: ignore[operator]
    scale = _scale(numbers)
    first, stop, stride = (
        n * scale if isinstance(n, Dim) else int(_ratio(n) * scale) for n in numbers
    )
    sign = 1 if lowest(stride) >= 0 else -1
    return ceil_div(maximum((stop - first) * sign, 0), stride * sign)


def _ratio(number: float) -> Fraction:
    return Fraction(number).limit_denominator(_MAX_DENOMINATOR)


def _scale(numbers: Any) -> int:
    return math.lcm(*(_ratio(n).denominator for n in numbers if isinstance(n, float)))


def _declines(node: Node, settings: Any) -> str | None:
    start, end, step = numbers = [
        value_of(arguments(node)[key]) for key in ("start", "end", "step")
    ]
    if not all(isinstance(n, (int, float, torch.SymInt)) for n in numbers):
        return "a bound is a float that is known only at run time"
    if isinstance(step, torch.SymInt) and bounds(step)[0] < 0 < bounds(step)[1]:
        return "the sign of its step is known only at run time"
    floats = [n for n in numbers if isinstance(n, float)]
    if not value_of(node).is_floating_point() and not all(n.is_integer() for n in floats):
        return "it makes integers from fractions"
    symbolic = any(isinstance(n, torch.SymInt) for n in numbers)
    if not symbolic or all(_ratio(n) == n for n in floats):
        return None
    alike = not isinstance(step, torch.SymInt) and _rounds_alike(start, end, step)
    return None if alike else "its length depends on rounding in float64"


def _rounds_alike(start: Any, end: Any, step: float) -> bool:
    """Whether our length is PyTorch's over the whole range: in float64, 7 / 0.7 is above 10."""
    if isinstance(start, torch.SymInt) and isinstance(end, torch.SymInt):
        start, end = 0, end - start
    low, high = bounds(end if isinstance(end, torch.SymInt) else start)
    scale = _scale((start, end, step))
    if not max(abs(low), abs(high)) <= _MAX_CHECKED or scale > _MAX_DENOMINATOR or not _ratio(step):
        return False
    values = np.arange(int(low) - 1, int(high) + 1)
    plain: list[Any] = [values if isinstance(n, torch.SymInt) else n for n in (start, end, step)]
    first, stop, stride = (n * scale if n is values else int(_ratio(n) * scale) for n in plain)
    return bool(np.all(-((first - stop) // stride) == np.ceil((plain[1] - plain[0]) / step)))


def _fits_int32(node: Node) -> bool:
    """The upstream converters do arithmetic on sizes in int32."""
    if not is_size_arithmetic(node):
        return True
    sizes = value_of((node, *node.args))
    constants = [n for n in sizes if isinstance(n, int)]
    ends = [end for n in sizes for end in bounds(n) if math.isfinite(end)]
    return all(abs(n) < 2**31 for n in constants + ends)


def _arithmetic(operation: Callable[..., Size], call: Call, *sizes: Size) -> Size:
    return operation(*sizes)


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.arange.start_step, arange, _declines)
    for operation in (operator.add, operator.sub, operator.mul, operator.neg):
        wide = functools.partial(_arithmetic, operation)
        register(edits, operation, wide, takes=is_size_arithmetic, stock=_fits_int32)


def _steps(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(x.shape[0], dtype=torch.float16, device=x.device) * 2


def cases() -> list[Case]:
    return [
        Case("arange in fp16, dynamic", _steps, rows(), length(64)),
        Case(
            "arange with a step, dynamic",
            lambda x: torch.arange(0, x.shape[0], 4, device=x.device),
            rows()[::2],
            ({0: torch.export.Dim("length", min=5, max=64)},),
        ),
    ]
