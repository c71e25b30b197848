"""A TensorRT tensor with Python's operators. Each method is one layer, or none if it is a no-op."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import tensorrt as trt
import torch

from .dtypes import FROM_TRT, TO_TRT
from .size import Dim, Size, highest, lowest, maximum, minimum, product, same, typical

if TYPE_CHECKING:
    from .net import Net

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
        """Whether `dtype` has an answer: quantized types pass through layout changes unnamed."""
        return self.raw.dtype in FROM_TRT

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def may_be_single(self) -> bool:
        """Whether it has one axis, which can be of size 1."""
        return self.rank == 1 and _may_be_one(self.shape[0])

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def _result(self, layer: trt.ILayer | None, shape: Iterable[Size] | None = None) -> Tensor:
        return Tensor(self.net, self.net.output(layer), self.shape if shape is None else shape)

    def _resized(self, dim: int, *sizes: Size) -> tuple[Size, ...]:
        return (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    # Types

    def cast(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return self
        x = self
        if dtype == torch.uint8 and not x.dtype.is_floating_point:
            x = x.cast(torch.int32) % 256
        if torch.uint8 in (dtype, x.dtype) and torch.float32 not in (dtype, x.dtype):
            x = x.cast(torch.float32)  # TensorRT converts uint8 only to and from floats
        return x._result(x.net.raw.add_cast(x.raw, TO_TRT[dtype]))

    def widened(self) -> Tensor:
        """uint8 as int32, since only casts take uint8."""
        return self.cast(torch.int32) if self.raw.dtype == trt.DataType.UINT8 else self

    def copy(self) -> Tensor:
        return self._result(self.net.raw.add_identity(self.raw))

    # Layout

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        if _same_shape(shape, self.shape):
            return self
        layer = self.net.raw.add_shuffle(self.raw)
        layer.zero_is_placeholder = False
        if _static(shape):
            layer.reshape_dims = tuple(shape)
        else:
            layer.set_input(1, self.net.vector(shape))
        return self._result(layer, shape)

    def flatten(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Merges the axes from `start` up to `stop` into one; no axes make an axis of size 1."""
        stop = self.rank if stop is None else stop
        merged = product(self.shape[start:stop])
        return self.reshape((*self.shape[:start], merged, *self.shape[stop:]))

    def unflatten(self, dim: int, *sizes: Size) -> Tensor:
        return self.reshape(self._resized(dim, *sizes))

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
        return self._result(layer, (self.shape[axis] for axis in order))

    def move(self, sources: Sequence[int], to: int) -> Tensor:
        """Puts the axes `sources` side by side, the first of them at `to`."""
        rest = [axis for axis in range(self.rank) if axis not in sources]
        return self.permute([*rest[:to], *sources, *rest[to:]])

    def window(self, dim: int, start: Size, length: Size, step: Size = 1) -> Tensor:
        if same(start, 0) and same(step, 1) and same(length, self.shape[dim]):
            return self
        starts = [start if axis == dim else 0 for axis in range(self.rank)]
        steps = [step if axis == dim else 1 for axis in range(self.rank)]
        return self._slice(starts, self._resized(dim, length), steps)

    def broadcast_to(self, shape: Sequence[Size]) -> Tensor:
        x = self.with_rank(len(shape))
        if _same_shape(x.shape, shape):
            return x
        return x._slice([0] * x.rank, shape, list(map(_broadcast_step, x.shape, shape)))

    def pad(self, dim: int, length: Size) -> Tensor:
        """Extends an axis to `length` with zeros."""
        if same(length, self.shape[dim]):
            return self
        extra = self.net.full(self._resized(dim, length - self.shape[dim]), 0, self.dtype)
        return Tensor(self.net, concat([self, extra], dim).raw, self._resized(dim, length))

    def _slice(self, start: Sequence[Size], shape: Sequence[Size], step: Sequence[Size]) -> Tensor:
        parts = (start, shape, step)
        known = [tuple(part) if _static(part) else (0,) * self.rank for part in parts]
        layer = self.net.raw.add_slice(self.raw, *known)
        for number, part in enumerate(parts, 1):
            if layer is not None and not _static(part):
                layer.set_input(number, self.net.vector(part))
        return self._result(layer, shape)

    # Indexing. Only `take` counts a negative index from the end. With dynamic shapes, the scatter
    # layer silently drops the updates beyond the number of elements that it writes into, so it
    # must never get more.

    def take(self, dim: int, index: Tensor) -> Tensor:
        """Replaces an axis by the axes of `index`, picking whole slices."""
        layer = self.net.raw.add_gather(self.raw, index.raw, dim)
        return self._result(layer, self._resized(dim, *index.shape))

    def take_along(self, dim: int, index: Tensor) -> Tensor:
        layer = self.net.raw.add_gather_v2(self.raw, index.raw, trt.GatherMode.ELEMENT)
        layer.axis = dim
        return self._result(layer, index.shape)

    def put(self, coordinates: Tensor, rows: Tensor) -> Tensor:
        """Replaces the slices at `coordinates`, whose last axis runs over our leading axes.

        `rows` must be no larger than this tensor.
        """
        return self._scatter(coordinates, rows, trt.ScatterMode.ND, 0)

    def put_along(self, dim: int, index: Tensor, values: Tensor) -> Tensor:
        size = self.shape[dim]
        room = self.pad(dim, maximum(size, index.shape[dim]))
        return room._scatter(index, values, trt.ScatterMode.ELEMENT, dim).window(dim, 0, size)

    def _scatter(self, index: Tensor, values: Tensor, mode: trt.ScatterMode, dim: int) -> Tensor:
        layer = self.net.raw.add_scatter(self.raw, index.raw, values.raw, mode)
        if layer is not None and mode == trt.ScatterMode.ELEMENT:
            layer.axis = dim
        return self._result(layer)

    # Reductions keep the reduced axes, with size 1.

    def sum(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.SUM, dims)

    def mean(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.AVG, dims)

    def max(self, *dims: int) -> Tensor:
        return self._reduce(trt.ReduceOperation.MAX, dims)

    def _reduce(self, op: trt.ReduceOperation, dims: Sequence[int]) -> Tensor:
        layer = self.net.raw.add_reduce(self.raw, op, _bits(dims), True)
        return self._result(layer, (1 if i in dims else n for i, n in enumerate(self.shape)))

    def scan(self, dim: int, exclusive: bool = False) -> Tensor:
        """Running sums by one cumulative layer."""
        axis = self.net.scalar(dim, torch.int32).raw
        op = trt.CumulativeOperation.SUM
        return self._result(self.net.raw.add_cumulative(self.raw, axis, op, exclusive, False))

    def normalize(self, dims: Sequence[int], scale: Tensor, shift: Tensor, eps: float) -> Tensor:
        """`(x - mean) / sqrt(variance + eps) * scale + shift`, computed in float32."""
        layer = self.net.raw.add_normalization(self.raw, scale.raw, shift.raw, _bits(dims))
        return self._normalization(layer, 1, eps)

    def normalize_groups(self, groups: int, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
        """The same over groups of channels, with a scale and a shift for each channel."""
        axes = _bits(range(2, self.rank))
        layer = self.net.raw.add_normalization_v2(self.raw, scale.raw, shift.raw, axes)
        return self._normalization(layer, groups, eps)

    def _normalization(self, layer: trt.ILayer | None, groups: int, eps: float) -> Tensor:
        if layer is not None:
            layer.epsilon, layer.num_groups = eps, groups
            # APIs without the property compute in float32 in any case.
            if getattr(layer, "compute_precision", trt.float32) != trt.float32:
                layer.compute_precision = trt.float32
            if not self.net.strongly_typed:
                layer.precision = trt.float32
        return self._result(layer)

    # Elementwise. Numbers and sizes take this tensor's type, and shapes broadcast.

    def _binary(self, op: Op, other: Operand) -> Tensor:
        if not isinstance(other, Tensor):
            other = self.net.scalar(other, self.dtype)
        a, b = _aligned(self, other)
        layer = self.net.raw.add_elementwise(a.raw, b.raw, op)
        return self._result(layer, broadcast_shapes(a.shape, b.shape))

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

    def equals(self, other: Operand) -> Tensor:
        return self._binary(Op.EQUAL, other)

    def at_least(self, other: Operand) -> Tensor:
        return self._binary(Op.MAX, other)

    def at_most(self, other: Operand) -> Tensor:
        return self._binary(Op.MIN, other)

    def rsqrt(self) -> Tensor:
        root = self._result(self.net.raw.add_unary(self.raw, trt.UnaryOperation.SQRT))
        return self._result(self.net.raw.add_unary(root.raw, trt.UnaryOperation.RECIP))


def where(condition: Tensor, then: Tensor, otherwise: Operand) -> Tensor:
    if not isinstance(otherwise, Tensor):
        otherwise = then.net.scalar(otherwise, then.dtype)
    parts = _aligned(condition, then, otherwise)
    layer = then.net.raw.add_select(*(part.raw for part in parts))
    return then._result(layer, broadcast_shapes(*(part.shape for part in parts)))


def concat(parts: Sequence[Tensor], dim: int) -> Tensor:
    parts = [part for part in parts if not same(part.shape[dim], 0)] or parts[:1]
    first = parts[0]
    if len(parts) == 1:
        return first
    layer = first.net.raw.add_concatenation([part.raw for part in parts])
    if layer is not None:
        layer.axis = dim
    return first._result(layer, first._resized(dim, sum(part.shape[dim] for part in parts)))


def broadcast_shapes(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_size(result[axis], size)
    return tuple(result)


def _broadcast_size(a: Size, b: Size) -> Size:
    if same(a, b) or same(b, 1) or not _may_be_one(a):
        return a
    if same(a, 1) or not _may_be_one(b):
        return b
    chosen = a + _is_one(a) * (b - a)
    assert isinstance(chosen, Dim)
    low, high = min(lowest(a), lowest(b)), max(highest(a), highest(b))
    return Dim.opaque(chosen.net, low, high, lambda: chosen.raw, max(typical(a), typical(b)))


def _broadcast_step(size: Size, target: Size) -> Size:
    if same(size, target) or not _may_be_one(size):
        return 1
    return 1 - _is_one(size)


def _may_be_one(size: Size) -> bool:
    return lowest(size) <= 1 <= highest(size)


def _is_one(size: Size) -> Size:
    """1 where the size is 1, else 0."""
    return 2 * minimum(size, 1) - minimum(size, 2)


def _aligned(*tensors: Tensor) -> list[Tensor]:
    rank = max(tensor.rank for tensor in tensors)
    return [tensor.with_rank(rank) for tensor in tensors]


def _is(operand: Operand, number: int) -> bool:
    return isinstance(operand, int) and operand == number


def _static(sizes: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def _bits(dims: Iterable[int]) -> int:
    return sum(1 << dim for dim in dims)
