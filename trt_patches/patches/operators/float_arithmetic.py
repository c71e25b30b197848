"""Pointwise operators on floats whose upstream formula holds only for ordinary values."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches.conversion.operands import as_tensor
from trt_patches.conversion.register import Call, register
from trt_patches.conversion.widening import kept_apart
from trt_patches.fx.epilogues import follows_a_convolution
from trt_patches.fx.families import overloads, packets
from trt_patches.fx.nodes import (
    bounds,
    expression_bounds,
    makes_floats,
    packet_of,
    ranges_of,
    tensors_of,
    value_of,
)
from trt_patches.network import Dim, Tensor, where
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import expression_of

PATCH = Patch(
    fault="`softplus` ignores its threshold and overflows, `trunc` and `atan2` turn an infinity "
    "into NaN, and `remainder`, `fmod` and rounded divisions in fp16 round the quotient first. "
    "`log1p` and `expm1` lose small values. In fp16 arithmetic, a number, a size or a scalar on "
    "the CPU that is beyond the range of fp16 becomes an infinity or zero, so that `x / 65535` is "
    "0.",
    fix="Uses formulas that hold for all values, in float32.",
)

Operand = Tensor | float | Dim
_LARGEST_QUOTIENT = 2.0**43
_LARGEST_HEAD = 2.0**128 - 2.0**116  # of 12 bits
_BITS_OF_A_ROUND = 40
_SMALL = 0.03  # below, four terms of a series are more exact than adding 1
_HALF = torch.finfo(torch.float16)
_LONGEST = 2**31  # stands for a size without a limit
_SUMS = packets("add sub")
_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add.Tensor add.Scalar": operator.add,
    "sub.Tensor sub.Scalar": operator.sub,
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
}


def _wide(call: Call, *operands: Operand) -> list[Tensor]:
    """Beside an fp16 or bf16 tensor, a scalar tensor is rounded to that type first."""
    rounded = (x.cast(call.dtype) if isinstance(x, Tensor) else x for x in operands)
    return [as_tensor(call.net, x, torch.float32) for x in rounded]


def _truncated(x: Tensor) -> Tensor:
    return where(x < 0, x.unary("CEIL"), x.unary("FLOOR"))


def trunc(call: Call, x: Tensor) -> Tensor:
    return _truncated(x)


def softplus(call: Call, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    wide = x.cast(torch.float32)
    layer = call.net.raw.add_activation((wide * beta).raw, trt.ActivationType.SOFTPLUS)
    layer.alpha, layer.beta = 1 / beta, 1
    return where(wide * beta > threshold, wide, wide.result(layer))


def log1p(call: Call, x: Tensor) -> Tensor:
    x = x.cast(torch.float32)
    return _series_near_zero(x, (-1 / 2, 1 / 3, -1 / 4), (x + 1).unary("LOG"))


def expm1(call: Call, x: Tensor) -> Tensor:
    x = x.cast(torch.float32)
    return _series_near_zero(x, (1 / 2, 1 / 6, 1 / 24), x.unary("EXP") - 1)


def _series_near_zero(x: Tensor, weights: tuple[float, ...], elsewhere: Tensor) -> Tensor:
    """`weights` are of the powers from the second to the fourth."""
    second, third, fourth = weights
    series = (((x * fourth + third) * x + second) * x + 1) * x
    return where(x.unary("ABS") < _SMALL, series, elsewhere)


def atan2(call: Call, y: Operand, x: Operand) -> Tensor:
    y, x = _wide(call, y, x)
    alike = y.unary("ABS").equals(x.unary("ABS"))  # 0 / 0 and inf / inf have limits
    slope = where(~alike, (y / x).unary("ABS"), (~x.equals(0)).cast(x.dtype))
    angle = slope.unary("ATAN")
    angle = where(_is_negative(x), -angle + math.pi, angle)
    return where(_is_negative(y), -angle, angle)


def _is_negative(x: Tensor) -> Tensor:
    """Whether the value is negative, counting -0.0."""
    return (x < 0) | (x.unary("RECIP") < 0)


def _in_two(x: Tensor) -> tuple[Tensor, Tensor]:
    """Splits a value into parts of 12 bits, whose products are exact.

    The split is made at a scale that cannot overflow.
    """
    is_large = x.unary("ABS") > 2.0**100
    scaled = where(is_large, x * 2.0**-16, x)
    shifted = scaled * 2**12
    high = (shifted + scaled) - shifted
    high = where(is_large, high.at_most(_LARGEST_HEAD * 2.0**-16) * 2.0**16, high)
    return high, x - high


def _steps_in(
    size: Tensor, step: Tensor, parts: tuple[Tensor, Tensor], rounding: str
) -> tuple[Tensor, Tensor]:
    """How many steps fit, to about 22 bits, and the exact remainder. `parts` is the split step."""
    count, rest = (size / step).unary(rounding), size
    for times, part in itertools.product(_in_two(count), parts):
        rest = rest - times * part
    return count, where(count.equals(0), size, rest)


def _divided(a: Tensor, b: Tensor, floor: bool) -> tuple[Tensor, Tensor]:
    """The quotient, and the remainder for a quotient that two steps can reach."""
    size, step = a.unary("ABS"), b.unary("ABS")
    parts = _in_two(step)
    most, rest = _steps_in(size, step, parts, "FLOOR")  # one more could overflow
    more, rest = _steps_in(rest, step, parts, "ROUND")
    beyond = (most > _LARGEST_QUOTIENT) & (size < math.inf) & (step > 0)
    count, rest = where(beyond, most, most + more), where(~beyond, rest, 0)
    count, rest = where(rest < 0, count - 1, count), where(rest < 0, rest + step, rest)
    opposed = (a < 0) ^ (b < 0)
    count, rest = where(opposed, -count, count), where(a < 0, -rest, rest)
    if not floor:
        return count, rest
    over = opposed & (rest.unary("ABS") > 0)
    return where(over, count - 1, count), where(over, rest + b, rest)


def _part(number: int, floor: bool, call: Call, a: Operand, b: Operand) -> Tensor:
    first, second = _wide(call, a, b)
    if number == 1 and call.dtype != torch.float16:  # whose quotients are all within reach
        first = _within_reach(first, second, b)
    return _divided(first, second, floor)[number]


def _within_reach(a: Tensor, b: Tensor, given: Operand) -> Tensor:
    """Reduces the dividend by ever smaller multiples of the divisor, which keeps the remainder."""
    is_known = isinstance(given, (int, float)) and 0 < abs(given) < math.inf
    least = math.log2(abs(given)) if is_known else 0 if isinstance(given, Dim) else -126  # type: ignore[arg-type]
    multiples = [b]
    for _ in range(math.ceil((128 - least) / _BITS_OF_A_ROUND) - 1):
        multiples.append(multiples[-1] * 2.0**_BITS_OF_A_ROUND)
    for multiple in reversed(multiples[1:]):
        a = _divided(a, multiple, False)[1]
    return a


def divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _with_a_wide_number(operator.truediv, call, a, b)
    if rounding_mode == "floor":
        return _part(0, True, call, a, b)
    first, second = _wide(call, a, b)
    return _truncated((first / second).cast(call.dtype))


def _division_is_beyond_stock(node: Node) -> bool:
    rounds = node.kwargs.get("rounding_mode") is not None
    return makes_floats(node) if rounds else _has_a_number_beyond_half(node)


def _is_a_number(node: Node, place: int) -> bool:
    """Whether PyTorch reads that operand in float32, as it can a scalar tensor on the CPU.

    CUDA's kernels do so for all but a dividend, and the CPU's for a divisor or a second factor.
    A scalar on the GPU is rounded to the type of the result.
    """
    operand, result = value_of((node.args[place], node))
    if not isinstance(operand, torch.Tensor):
        return True
    if operand.dim() or operand.device.type != "cpu" or operand.dtype == result.dtype:
        return False
    if result.device.type == "cpu":
        return place == 1 and packet_of(node) not in _SUMS
    return place == 1 or packet_of(node) is not torch.ops.aten.div


def _with_a_wide_number(
    function: Callable[..., Tensor], call: Call, a: Operand, b: Operand, alpha: Operand = 1
) -> Tensor:
    """A float that is computed from sizes arrives as a tensor, and must not be rounded either."""
    first, second = (
        as_tensor(call.net, x, torch.float32) if _is_a_number(call.node, n) else _wide(call, x)[0]
        for n, x in enumerate((a, b))
    )
    if not (isinstance(alpha, int) and alpha == 1):
        second = second * as_tensor(call.net, alpha, torch.float32)
    y = function(first, second).cast(call.dtype)
    return kept_apart(y) if y.rank > 1 and follows_a_convolution(call.node) else y


def _magnitudes(number: Any) -> tuple[float, float]:
    """The least and the greatest. Zero and the infinities are exact, and count as 1."""
    if not isinstance(number, (torch.SymInt, torch.SymFloat)):
        is_exact = not isinstance(number, (int, float)) or abs(number) in (0, math.inf)
        return (1, 1) if is_exact else (abs(number), abs(number))
    low, high = bounds(number) if isinstance(number, torch.SymInt) else _float_bounds(number)
    return max(low, -high, isinstance(number, torch.SymInt)), max(-low, high)


def _float_bounds(number: torch.SymFloat) -> tuple[float, float]:
    """PyTorch knows no bounds for a root, so this tries the ends of the sizes' ranges."""
    expression = expression_of(number)
    symbols = list(expression.free_symbols)
    spans = (expression_bounds(symbol, ranges_of(number)) for symbol in symbols)
    corners = itertools.product(*((max(low, 1), min(high, _LONGEST)) for low, high in spans))
    try:
        ends = [float(expression.subs(zip(symbols, c, strict=True))) for c in corners]
    except (ArithmeticError, TypeError, ValueError):
        return -math.inf, math.inf
    return min(ends), max(ends)


def _has_a_number_beyond_half(node: Node) -> bool:
    """A tiny term, such as an epsilon, does not count: rounding it costs one last digit at most."""
    if getattr(value_of(node), "dtype", None) != torch.float16:
        return False
    if any(_is_a_number(node, n) and tensors_of(node.args[n]) for n in (0, 1)):
        return True  # a tensor can hold any value
    a, b, alpha = map(_magnitudes, value_of((*node.args, node.kwargs.get("alpha", 1)))[:3])
    least = alpha[0] if packet_of(node) in _SUMS else min(a[0], b[0])
    return least < _HALF.smallest_normal or max(a[1], b[1], alpha[1], b[1] * alpha[1]) > _HALF.max


def install(edits: Edits) -> None:
    converters: dict[str, Callable[..., Tensor]] = {
        "trunc": trunc,
        "softplus": softplus,
        "log1p": log1p,
        "expm1": expm1,
        "atan2": atan2,
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": functools.partial(
            _part, 1, True
        ),
        "fmod.Tensor fmod.Scalar": functools.partial(_part, 1, False),
        "floor_divide floor_divide.Scalar": functools.partial(_part, 0, True),
    }
    for names, converter in converters.items():
        for op in overloads(names):
            register(edits, op, converter, takes=makes_floats, any_volume=True)
    for op in overloads("div.Tensor_mode div.Scalar_mode"):
        register(edits, op, divide, takes=_division_is_beyond_stock, any_volume=True)
    for names, function in _ARITHMETIC.items():
        for op in overloads(names):
            converter = functools.partial(_with_a_wide_number, function)
            register(edits, op, converter, takes=_has_a_number_beyond_half, any_volume=True)


def cases() -> list[Case]:
    x = torch.tensor([-3.0, 0.5, 100, math.inf])
    return [
        Case(
            "softplus and trunc of large values",
            lambda x: (F.softplus(x, 2, 0.2), x.trunc()),
            [(x,)],
        )
    ]
