"""A TensorRT tensor with Python's operators. Each method is one layer, or none if it is a no-op."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import TypeAlias

import tensorrt as trt
import torch

from .dtypes import BYTES, FROM_TRT, TO_TRT
from .net import Net
from .shapes import broadcast_shapes, broadcast_step, may_be_one, same_shape
from .size import INFINITY, Dim, Size, highest, is_static, product, same, vector

MAX_RANK = 8
Op: TypeAlias = trt.ElementWiseOperation
Operand: TypeAlias = "Tensor | float | Dim"


class Tensor:
    def __init__(self, net: Net, raw: trt.ITensor, shape: Iterable[Size]) -> None:
        self.net, self.raw, self.shape = net, raw, tuple(shape)

    @property
    def dtype(self) -> torch.dtype:
        return FROM_TRT[self.raw.dtype]

    @property
    def is_held(self) -> bool:
        """Whether `dtype` is defined. Quantized types pass through layout changes without one."""
        return self.raw.dtype in FROM_TRT

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def may_be_single(self) -> bool:
        """Whether it has one axis, which can be of size 1."""
        return self.rank == 1 and may_be_one(self.shape[0])

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a tensor's value is known only at run time: test `is None` instead")

    def result(self, layer: trt.ILayer | None, shape: Iterable[Size] | None = None) -> Tensor:
        return Tensor(self.net, self.net.output(layer), self.shape if shape is None else shape)

    def resized(self, dim: int, *sizes: Size) -> tuple[Size, ...]:
        return (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    # Types

    def cast(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return self
        x = self
        if dtype == torch.bool:
            return ~x.widened().equals(0)
        if dtype == torch.uint8 and not x.dtype.is_floating_point:
            x = x.cast(torch.int32) % 256
        if dtype == torch.int8 and x.dtype != torch.bool:  # PyTorch wraps around
            x = (x.cast(torch.int32) + 128) % 256 - 128
        if torch.uint8 in (dtype, x.dtype) and torch.float32 not in (dtype, x.dtype):
            x = x.cast(torch.float32)  # TensorRT converts uint8 only to and from floats
        return x.result(x.net.raw.add_cast(x.raw, TO_TRT[dtype]))

    def widened(self) -> Tensor:
        """Casts uint8 to int32, since few layers other than casts accept uint8."""
        return self.cast(torch.int32) if self.is_held and self.dtype in BYTES else self

    def copy(self) -> Tensor:
        return self.result(self.net.raw.add_identity(self.raw))

    # Layout

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        return self if same_shape(shape, self.shape) else self._reshape(shape)

    def sized_like(self, sizes: Sequence[Size]) -> Tensor:
        """Tells TensorRT which of its sizes equal these, so that it need not allow for a 1."""
        shape = [
            other if same(own, other) else own for own, other in zip(self.shape, sizes, strict=True)
        ]
        return self if is_static(shape) else self._reshape(shape)

    def _reshape(self, shape: Sequence[Size]) -> Tensor:
        layer = self.net.raw.add_shuffle(self.raw)
        layer.zero_is_placeholder = False
        if is_static(shape):
            layer.reshape_dims = tuple(shape)
        else:
            layer.set_input(1, vector(self.net, shape))
        return self.result(layer, shape)

    def flatten(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Merges the axes from `start` up to `stop` into one; no axes make an axis of size 1."""
        stop = self.rank if stop is None else stop
        merged = product(self.shape[start:stop])
        return self.reshape((*self.shape[:start], merged, *self.shape[stop:]))

    def unflatten(self, dim: int, *sizes: Size) -> Tensor:
        return self.reshape(self.resized(dim, *sizes))

    def unsqueeze(self, dim: int) -> Tensor:
        return self.flatten(dim, dim)

    def with_rank(self, rank: int) -> Tensor:
        """Adds or drops leading axes of size 1."""
        return self.reshape(((1,) * rank + self.shape)[self.rank :])

    def along(self, dim: int, rank: int) -> Tensor:
        """Gives this tensor `rank` axes, its own starting at `dim` and the others of size 1."""
        return self.reshape((1,) * dim + self.shape + (1,) * (rank - dim - self.rank))

    def permute(self, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return self
        layer = self.net.raw.add_shuffle(self.raw)
        layer.first_transpose = tuple(order)
        return self.result(layer, (self.shape[axis] for axis in order))

    def move(self, sources: Sequence[int], to: int) -> Tensor:
        """Puts the axes `sources` side by side, the first of them at `to`."""
        rest = [axis for axis in range(self.rank) if axis not in sources]
        return self.permute([*rest[:to], *sources, *rest[to:]])

    def window(self, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
        if same(start, 0) and same(step, 1) and same(length, self.shape[dim]):
            return self
        starts = [start if axis == dim else 0 for axis in range(self.rank)]
        steps = [step if axis == dim else 1 for axis in range(self.rank)]
        return self._slice(starts, self.resized(dim, length), steps)

    def broadcast_to(self, shape: Sequence[Size]) -> Tensor:
        x = self.with_rank(len(shape))
        if same_shape(x.shape, shape):
            return x
        return x._slice([0] * x.rank, shape, list(map(broadcast_step, x.shape, shape)))

    def pad(self, dim: int, length: Size) -> Tensor:
        """Extends an axis to `length` with zeros."""
        if same(length, self.shape[dim]):
            return self
        extra = full(self.net, self.resized(dim, length - self.shape[dim]), 0, self.dtype)
        return Tensor(self.net, concat([self, extra], dim).raw, self.resized(dim, length))

    def _slice(self, start: Sequence[Size], shape: Sequence[Size], step: Sequence[Size]) -> Tensor:
        parts = (start, shape, step)
        known = [tuple(part) if is_static(part) else (0,) * self.rank for part in parts]
        layer = self.net.raw.add_slice(self.raw, *known)
        for number, part in enumerate(parts, 1):
            if layer is not None and not is_static(part):
                layer.set_input(number, vector(self.net, part))
        return self.result(layer, shape)

    # Reductions keep the reduced axes, with size 1.

    def sum(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.SUM, dims)

    def mean(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.AVG, dims)

    def max(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.MAX, dims)

    def min(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.MIN, dims)

    def prod(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.PROD, dims)

    def _reduce(self, op: trt.ReduceOperation, dims: Sequence[int]) -> Tensor:
        """TensorRT-RTX can miscompile a reduction of one element, so none is emitted."""
        if all(same(self.shape[dim], 1) for dim in dims):
            return self
        layer = self.net.raw.add_reduce(self.raw, op, bits(dims), True)
        return self.result(layer, (1 if i in dims else n for i, n in enumerate(self.shape)))

    def top(self, dim: int, count: int, largest: bool) -> tuple[Tensor, Tensor]:
        """The top values in order, and their indices. It needs two axes, and does not order NaN."""
        op = trt.TopKOperation.MAX if largest else trt.TopKOperation.MIN
        layer = self.net.raw.add_topk(self.raw, op, count, bits([dim]))
        values = self.result(layer, self.resized(dim, count))
        return values, Tensor(self.net, layer.get_output(1), values.shape)

    # Elementwise. Numbers and sizes take this tensor's type, and shapes broadcast.

    def _binary(self, op: Op, other: Operand) -> Tensor:
        if not isinstance(other, Tensor):
            other = scalar(self.net, other, self.dtype)
        a, b = _aligned(self, other)
        layer = self.net.raw.add_elementwise(a.raw, b.raw, op)
        return self.result(layer, broadcast_shapes(a.shape, b.shape))

    def __add__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else self._binary(Op.SUM, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else self._binary(Op.SUB, other)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is(other, 1) else self._binary(Op.PROD, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._binary(Op.DIV, other)

    def __floordiv__(self, other: Operand) -> Tensor:
        return self._binary(Op.FLOOR_DIV, other)

    def __mod__(self, other: Operand) -> Tensor:
        return self - self // other * other

    def __lt__(self, other: Operand) -> Tensor:
        return self._binary(Op.LESS, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self._binary(Op.GREATER, other)

    def __and__(self, other: Operand) -> Tensor:
        return self._binary(Op.AND, other)

    def __or__(self, other: Operand) -> Tensor:
        return self._binary(Op.OR, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self._binary(Op.XOR, other)

    def __invert__(self) -> Tensor:
        return self.unary("NOT")

    def __neg__(self) -> Tensor:
        return self * -1

    def power(self, other: Operand) -> Tensor:
        return self._binary(Op.POW, other)

    def equals(self, other: Operand) -> Tensor:
        return self._binary(Op.EQUAL, other)

    def at_least(self, other: Operand) -> Tensor:
        return self._binary(Op.MAX, other)

    def at_most(self, other: Operand) -> Tensor:
        return self._binary(Op.MIN, other)

    def unary(self, name: str) -> Tensor:
        """`name` is one of TensorRT's unary operations."""
        return self.result(self.net.raw.add_unary(self.raw, getattr(trt.UnaryOperation, name)))

    def relu(self) -> Tensor:
        return self.result(self.net.raw.add_activation(self.raw, trt.ActivationType.RELU))

    def softmax(self) -> Tensor:
        """Over the last of two or more axes."""
        layer = self.net.raw.add_softmax(self.raw)
        layer.axes = bits([self.rank - 1])
        return self.result(layer)

    def __matmul__(self, other: Tensor) -> Tensor:
        """Multiplies matrices, or batches of matrices with the same batch shape."""
        plain = trt.MatrixOperation.NONE
        layer = self.net.raw.add_matrix_multiply(self.raw, plain, other.raw, plain)
        return self.result(layer, (*self.shape[:-1], other.shape[-1]))

    def rsqrt(self) -> Tensor:
        return self.unary("SQRT").unary("RECIP")


def wrap(net: Net, raw: trt.ITensor) -> Tensor:
    """A tensor of which only what TensorRT reports is known."""
    shape = cache(lambda: net.output(net.raw.add_shape(raw)))

    def size(axis: int) -> Size:
        def build() -> trt.ITensor:
            return net.output(net.raw.add_slice(shape(), (axis,), (1,), (1,)))

        return Dim.opaque(net, 0, INFINITY, build)

    return Tensor(net, raw, [n if n >= 0 else size(i) for i, n in enumerate(raw.shape)])


def constant(net: Net, value: torch.Tensor, name: str | None = None) -> Tensor:
    """Adds a constant. uint8 becomes int32, as in `Tensor.widened`."""
    value = value.int() if value.dtype in BYTES else value
    if value.numel() == 0:
        return full(net, tuple(value.shape), 0, value.dtype)
    return Tensor(net, net.weights(value, name), value.shape)


def as_tensor(net: Net, operand: trt.ITensor | torch.Tensor) -> Tensor:
    """An operand as Torch-TensorRT's converters get it."""
    return wrap(net, operand) if isinstance(operand, trt.ITensor) else constant(net, operand)


def scalar(net: Net, value: float | Dim, dtype: torch.dtype) -> Tensor:
    if isinstance(value, Dim):
        return Tensor(net, value.raw, (1,)).reshape(()).cast(dtype)
    exact = torch.float64 if isinstance(value, float) else torch.int64
    return constant(net, torch.tensor(value, dtype=exact, device="cpu").to(dtype))


def full(net: Net, shape: Sequence[Size], value: float | Dim, dtype: torch.dtype) -> Tensor:
    return scalar(net, value, dtype).broadcast_to(shape)


def position_type(size: Size) -> torch.dtype:
    """int32, unless the size is known to need more."""
    return torch.int64 if 2**31 <= highest(size) < INFINITY else torch.int32


def iota(net: Net, length: Size) -> Tensor:
    """0, 1, ... up to `length`."""
    dtype = position_type(length)
    layer = net.raw.add_fill((0,), trt.FillOperation.LINSPACE, TO_TRT[dtype])
    layer.set_input(0, vector(net, [length]))
    layer.set_input(1, scalar(net, 0, dtype).raw)
    layer.set_input(2, constant(net, torch.ones(1, dtype=dtype, device="cpu")).raw)
    return Tensor(net, net.output(layer), (length,))


def where(condition: Tensor, then: Tensor, otherwise: Operand) -> Tensor:
    if not isinstance(otherwise, Tensor):
        otherwise = scalar(then.net, otherwise, then.dtype)
    parts = _aligned(condition, then, otherwise)
    layer = then.net.raw.add_select(*(part.raw for part in parts))
    return then.result(layer, broadcast_shapes(*(part.shape for part in parts)))


def concat(parts: Sequence[Tensor], dim: int) -> Tensor:
    parts = [part for part in parts if not same(part.shape[dim], 0)] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    layer = first.net.raw.add_concatenation([part.raw for part in parts])
    if layer is not None:
        layer.axis = dim
    return first.result(layer, first.resized(dim, sum(part.shape[dim] for part in parts)))


def _aligned(*tensors: Tensor) -> list[Tensor]:
    rank = max(tensor.rank for tensor in tensors)
    return [tensor.with_rank(rank) for tensor in tensors]


def _is(operand: Operand, number: int) -> bool:
    return isinstance(operand, int) and operand == number


def bits(dims: Iterable[int]) -> int:
    return sum(1 << dim for dim in dims)
