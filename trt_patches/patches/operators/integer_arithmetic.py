"""Pointwise operators on integers and booleans, which never pass through a float here."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.limits import MAX_VOLUME, largest_volume
from trt_patches.conversion.operands import as_tensor
from trt_patches.conversion.register import Call, register
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import arguments, tensors_of, value_of
from trt_patches.network import MAX_RANK, Dim, Tensor, accumulator, constant, full, take, where
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch

PATCH = Patch(
    fault="`remainder`, `fmod`, `pow` and divisions of integers pass through float32 or overflow, "
    "and `floor`, `isinf`, arithmetic on booleans and a number beyond int32 fail the build. "
    "Padding integers with a large number rounds it, so that the greatest int32 becomes the least.",
    fix="Uses exact integer arithmetic in PyTorch's types. Such a padding runs in PyTorch.",
    reports=("https://github.com/pytorch/TensorRT/issues/3230",),
)

Operand = Tensor | float | Dim
_WIDE = torch.int32, torch.int64


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    rest = a % b
    return where(_rounds_away(a, b, rest), rest - b, rest)


def _truncated(a: Tensor, b: Tensor) -> Tensor:
    return a // b + _rounds_away(a, b, a % b).cast(a.dtype)


def _rounds_away(a: Tensor, b: Tensor, rest: Tensor) -> Tensor:
    """Where rounding the quotient down takes it away from zero."""
    return ((a < 0) ^ (b < 0)) & ~rest.equals(0)


def _divide(a: Tensor, b: Tensor, rounding_mode: str) -> Tensor:
    return a // b if rounding_mode == "floor" else _truncated(a, b)


def _clamp(x: Tensor, min: Tensor | None = None, max: Tensor | None = None) -> Tensor:
    x = x if min is None else x.at_least(min)
    return x if max is None else x.at_most(max)


def _bitwise(a: Tensor, b: Tensor, both: int, one: int) -> Tensor:
    """`a + b` is `(a | b) + (a & b)`, so the three follow from the bits that both have."""
    places = constant(a.net, torch.tensor(_place_values(a.dtype), dtype=a.dtype, device="cpu"))
    a_bits, b_bits = (_bits(x.unsqueeze(x.rank), places) for x in (a, b))
    shared = where(a_bits & b_bits, places, 0)
    shared = shared.sum(shared.rank - 1).reshape(shared.shape[:-1])
    return (a + b) * one + shared * (both - 2 * one)


def _bits(x: Tensor, places: Tensor) -> Tensor:
    is_sign = places < 0
    return (is_sign & (x < 0)) | (~is_sign & (x // places.at_least(1) % 2).equals(1))


def _place_values(dtype: torch.dtype) -> list[int]:
    top = torch.iinfo(dtype).bits - 1
    return [*(2**bit for bit in range(top)), -(2**top)]


def power(call: Call, base: Operand, exponent: Operand) -> Tensor:
    """By squaring, which wraps around as PyTorch does."""
    dtype = accumulator(call.dtype)
    first = as_tensor(call.net, base, dtype)
    if isinstance(exponent, int):
        bits = zip(reversed(bin(exponent)[2:]), _squares(first), strict=False)
        factors: list[Tensor] = [square for bit, square in bits if bit == "1"]
        return functools.reduce(Tensor.__mul__, factors or [full(call.net, first.shape, 1, dtype)])
    count = as_tensor(call.net, exponent, dtype)
    digits = [count // 2**bit % 2 for bit in range(torch.iinfo(dtype).bits - 1)]
    if isinstance(base, int):  # TensorRT fails to build a long product of selected constants
        pairs = _squares(torch.tensor([1, base], device="cpu").to(dtype))
        factors = [take(constant(call.net, next(pairs)), 0, digit) for digit in digits]
    else:
        squares = _squares(first)
        factors = [where(digit.equals(1), next(squares), 1) for digit in digits]
    vanishes = (count < 0) & ~(first.equals(1) | first.equals(-1))
    return where(~vanishes, functools.reduce(operator.mul, factors), 0)


def _squares(x: Any) -> Iterator[Any]:
    while True:
        yield x
        x = x * x


def _identity(x: Tensor) -> Tensor:
    return x


# Operands come in the type in which PyTorch computes, with booleans as int32.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "add.Tensor add.Scalar": lambda a, b, alpha=1: a + b * alpha,
    "sub.Tensor sub.Scalar": lambda a, b, alpha=1: a - b * alpha,
    "mul.Tensor mul.Scalar": operator.mul,
    "floor_divide floor_divide.Scalar": operator.floordiv,
    "div.Tensor_mode div.Scalar_mode": _divide,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": operator.mod,
    "fmod.Tensor fmod.Scalar": _fmod,
    "maximum": Tensor.at_least,
    "minimum": Tensor.at_most,
    "clamp clamp.Tensor": _clamp,
    "hardtanh": lambda x, low=-1, high=1: x.at_least(low).at_most(high),
    "relu": lambda x: x.at_least(0),
    "neg": operator.neg,
    "abs": lambda x: x.at_least(-x),
    "sign": lambda x: x.at_least(-1).at_most(1),
    "floor ceil round trunc": _identity,
    "isinf isnan": lambda x: x < x,
    "eq.Tensor eq.Scalar": Tensor.equals,
    "ne.Tensor ne.Scalar": lambda a, b: ~a.equals(b),
    "lt.Tensor lt.Scalar": operator.lt,
    "gt.Tensor gt.Scalar": operator.gt,
    "le.Tensor le.Scalar": lambda a, b: ~(a > b),
    "ge.Tensor ge.Scalar": lambda a, b: ~(a < b),
}
# The upstream converters take these for booleans.
_BITWISE: dict[str, Callable[..., Tensor]] = {
    "bitwise_not": lambda x: -x - 1,
    "bitwise_and.Tensor bitwise_and.Scalar": functools.partial(_bitwise, both=1, one=0),
    "bitwise_or.Tensor bitwise_or.Scalar": functools.partial(_bitwise, both=1, one=1),
    "bitwise_xor.Tensor bitwise_xor.Scalar": functools.partial(_bitwise, both=0, one=1),
}
_LOGICAL: dict[str, Callable[..., Tensor]] = {
    "logical_not": operator.invert,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
}


def _promoted(function: Callable[..., Tensor], call: Call, *args: Any, **kwargs: Any) -> Tensor:
    dtype = accumulator(_computed_in(call.node))

    def operand(value: Any) -> Any:
        is_number = isinstance(value, (Tensor, int, float, Dim))
        return as_tensor(call.net, value, dtype) if is_number else value

    return function(*map(operand, args), **{name: operand(v) for name, v in kwargs.items()})


def _on_truths(function: Callable[..., Tensor], call: Call, *operands: Tensor) -> Tensor:
    return function(*(operand.cast(torch.bool) for operand in operands))


def _computed_in(node: Node) -> torch.dtype:
    """The result's type, or for a comparison that to which its operands are promoted."""
    dtype: torch.dtype = value_of(node).dtype
    if dtype != torch.bool or len(node.args) < 2:
        return dtype if dtype != torch.bool else value_of(node.args[0]).dtype
    first, second = (_plain(value) for value in value_of(node.args[:2]))
    return torch.result_type(first, True if second is None else second)


def _plain(value: Any) -> Any:
    """Something that promotes as the value does."""
    if isinstance(value, torch.Tensor):
        return torch.empty([1] * min(value.dim(), 1), dtype=value.dtype, device="meta")
    return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(value), value)


def _of_integers(node: Node) -> bool:
    if not isinstance(value_of(node), torch.Tensor):
        return False
    dtype = _computed_in(node)
    return not (dtype.is_floating_point or dtype.is_complex)


def _not_of_booleans(node: Node) -> bool:
    return any(tensor.dtype != torch.bool for tensor in tensors_of((node, node.args)))


def _of_booleans(node: Node) -> bool:
    return len(tensors_of(node.args)) == 2 and not _not_of_booleans(node)


def _no_room_for_bits(node: Node, settings: Any) -> str | None:
    shape = value_of(node).shape
    fits = len(shape) < MAX_RANK and largest_volume(shape) * 64 <= MAX_VOLUME
    return None if fits else "an axis for the bits would make it too large"


def _pads_inexactly(node: Node, settings: Any) -> str | None:
    if node.target is not torch.ops.aten.constant_pad_nd.default:
        return None
    value, is_wide = arguments(node)["value"], any(x.dtype in _WIDE for x in tensors_of(node))
    is_large = is_wide and isinstance(value, (int, float)) and abs(value) > 2**24
    return "its padding would be rounded to float32, or cut to int32" if is_large else None


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _pads_inexactly)
    for names, function in _FUNCTIONS.items():
        for op in overloads(names):
            converter = functools.partial(_promoted, function)
            register(edits, op, converter, takes=_of_integers, any_volume=True)
    for names, function in _BITWISE.items():
        for op in overloads(names):
            converter = functools.partial(_promoted, function)
            register(edits, op, converter, _no_room_for_bits, takes=_not_of_booleans)
    for names, function in _LOGICAL.items():
        for op in overloads(names):
            converter = functools.partial(_on_truths, function)
            register(edits, op, converter, takes=_not_of_booleans, any_volume=True)
    for name in ("and", "or", "xor"):  # the upstream converters refuse to broadcast
        [op] = overloads(f"bitwise_{name}.Tensor")
        converter = functools.partial(_on_truths, _LOGICAL[f"logical_{name}"])
        register(edits, op, converter, takes=_of_booleans, stock=_of_booleans, any_volume=True)
    for op in overloads("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar"):
        register(edits, op, power, takes=_of_integers, any_volume=True)


def cases() -> list[Case]:
    large = torch.tensor([2**62 + 12345, -(2**61) - 77, 2**24 + 1, 5])
    return [
        Case("remainder of large ids", lambda x: x % 100_003, [(large,)]),
        Case("powers of integers", lambda x: x**x, [(torch.tensor([3, 9, 11]),)]),
        Case("a number beyond int32", lambda x: x.floor() + 2**35, [(large,)]),
    ]
