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
from trt_patches.fx.nodes import arguments, bounds, value_of
from trt_patches.network import Dim, Size, Tensor, ceil_div, lowest, maximum
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import keep_in_pytorch

Number = float | Dim
_MAX_DENOMINATOR = 2**20
_MAX_CHECKED = 2**21


def arange(call: Call, start: Number, end: Number, step: Number = 1, **options: Any) -> Tensor:
    whole = not any(isinstance(n, float) and not n.is_integer() for n in (start, step))
    if whole:
        start, step = (int(n) if isinstance(n, float) else n for n in (start, step))
    dtype = torch.int64 if whole else torch.float32
    return call.net.iota(_length(start, end, step)).cast(dtype) * step + start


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


def _accepts(node: Node, settings: Any) -> bool:
    start, end, step = numbers = [
        value_of(arguments(node)[key]) for key in ("start", "end", "step")
    ]
    if not all(isinstance(n, (int, float, torch.SymInt)) for n in numbers):
        return False
    if isinstance(step, torch.SymInt) and bounds(step)[0] < 0 < bounds(step)[1]:
        return False
    floats = [n for n in numbers if isinstance(n, float)]
    if not value_of(node).is_floating_point() and not all(n.is_integer() for n in floats):
        return False
    symbolic = any(isinstance(n, torch.SymInt) for n in numbers)
    if not symbolic or all(_ratio(n) == n for n in floats):
        return True
    return not isinstance(step, torch.SymInt) and _rounds_alike(start, end, step)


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


def _on_sizes(node: Node, settings: Any = None) -> bool:
    return all(isinstance(n, (int, torch.SymInt)) for n in value_of((node, *node.args)))


def _fits_int32(node: Node) -> bool:
    """The stock converters do arithmetic on sizes in int32."""
    if not _on_sizes(node):
        return True
    sizes = value_of((node, *node.args))
    constants = [n for n in sizes if isinstance(n, int)]
    ends = [end for n in sizes for end in bounds(n) if math.isfinite(end)]
    return all(abs(n) < 2**31 for n in constants + ends)


def _arithmetic(operation: Callable[..., Size], call: Call, *sizes: Size) -> Size:
    return operation(*sizes)


def _feeds_arange_a_float(node: Node) -> bool:
    """In an engine it would be a float32, whose rounding can change the length."""
    readers = (
        u.target is torch.ops.aten.arange.start_step or _feeds_arange_a_float(u) for u in node.users
    )
    return isinstance(value_of(node), torch.SymFloat) and any(readers)


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _feeds_arange_a_float)
    register(edits, torch.ops.aten.arange.start_step, arange, _accepts)
    for operation in (operator.add, operator.sub, operator.mul, operator.neg):
        wide = functools.partial(_arithmetic, operation)
        register(edits, operation, wide, _on_sizes, stock=_fits_int32)
