"""Integers that may be known only at run time.

A `Dim` is a linear combination of unknowns, each with a range. Whatever that form decides
(`n - (n - 1)`, or `min(n, 100)` for n up to 64) is folded to a simpler value, and layers are added
only for what is left and only once it is used.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import TypeAlias

import tensorrt as trt
import torch

from .net import Net

INFINITY = math.inf
Op: TypeAlias = trt.ElementWiseOperation
Build: TypeAlias = Callable[[], trt.ITensor]


@dataclass(frozen=True)
class Unknown:
    """A run-time integer. Unknowns with equal keys have equal values."""

    key: Hashable
    low: float = field(compare=False)
    high: float = field(compare=False)
    typical: float = field(compare=False)


class Dim:
    """`offset` plus a weighted sum of unknowns, and the way to compute it in the network."""

    def __init__(self, net: Net, terms: Mapping[Unknown, int], offset: int, build: Build) -> None:
        self.net, self.terms, self.offset, self._build = net, dict(terms), offset, build

    @staticmethod
    def opaque(net: Net, low: float, high: float, build: Build, typical: float = 0) -> Size:
        """A value of which only the range is known."""
        unknown = Unknown(object(), low, high, min(max(typical, low), high))
        return int(low) if low == high else Dim(net, {unknown: 1}, 0, build)

    @cached_property
    def raw(self) -> trt.ITensor:
        """The value, as an int64 tensor of shape (1,)."""
        return self._build()

    def __add__(self, other: Size) -> Size:
        return self._linear(other, 1, Op.SUM)

    __radd__ = __add__

    def __sub__(self, other: Size) -> Size:
        return self._linear(other, -1, Op.SUB)

    def __rsub__(self, other: int) -> Size:
        terms = {unknown: -weight for unknown, weight in self.terms.items()}
        return Dim(self.net, terms, other - self.offset, _later(Op.SUB, other, self))

    def __neg__(self) -> Size:
        return 0 - self

    def __mul__(self, other: Size) -> Size:
        build = _later(Op.PROD, self, other)
        if isinstance(other, Dim):
            ends = [a * b if a and b else 0 for a in _range(self) for b in _range(other)]
            key = frozenset((frozenset(n.terms.items()), n.offset) for n in (self, other))
            unknown = Unknown(key, min(ends), max(ends), typical(self) * typical(other))
            return Dim(self.net, {unknown: 1}, 0, build)
        if other in (0, 1):
            return self if other else 0
        terms = {unknown: weight * other for unknown, weight in self.terms.items()}
        return Dim(self.net, terms, self.offset * other, build)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return _floor_div(self.net, self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_div(self.net, other, self)

    def __bool__(self) -> bool:
        raise TypeError("this size is known only at run time: use same(), lowest() or highest()")

    def __repr__(self) -> str:
        return f"{lowest(self)}..{highest(self)}"

    def _linear(self, other: Size, sign: int, op: Op) -> Size:
        if isinstance(other, int):
            if other == 0:
                return self
            return Dim(self.net, self.terms, self.offset + sign * other, _later(op, self, other))
        terms = dict(self.terms)
        for unknown, weight in other.terms.items():
            terms[unknown] = terms.get(unknown, 0) + sign * weight
        terms = {unknown: weight for unknown, weight in terms.items() if weight}
        offset = self.offset + sign * other.offset
        return Dim(self.net, terms, offset, _later(op, self, other)) if terms else offset


Size: TypeAlias = int | Dim


def lowest(size: Size) -> float:
    if isinstance(size, int):
        return size
    return size.offset + sum(w * (u.low if w > 0 else u.high) for u, w in size.terms.items())


def highest(size: Size) -> float:
    return -lowest(-size)


def typical(size: Size) -> float:
    """The value that the engine is tuned for. A guide to speed, never to correctness."""
    if isinstance(size, int):
        return size
    return size.offset + sum(weight * unknown.typical for unknown, weight in size.terms.items())


def same(a: Size, b: Size) -> bool:
    """Whether the two are equal at every run."""
    return _range(a - b) == (0, 0)


def minimum(a: Size, b: Size) -> Size:
    if highest(a - b) <= 0:
        return a
    if lowest(a - b) >= 0:
        return b
    low, high = map(min, _range(a), _range(b))
    return Dim.opaque(_net_of(a, b), low, high, _later(Op.MIN, a, b))


def maximum(a: Size, b: Size) -> Size:
    if lowest(a - b) >= 0:
        return a
    if highest(a - b) <= 0:
        return b
    low, high = map(max, _range(a), _range(b))
    return Dim.opaque(_net_of(a, b), low, high, _later(Op.MAX, a, b))


def ceil_div(a: Size, b: Size) -> Size:
    """`a / b` rounded up, for positive `b`."""
    return (a + (b - 1)) // b


def product(sizes: Iterable[Size]) -> Size:
    one: Size = 1
    return reduce(operator.mul, sizes, one)


def is_static(sizes: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def vector(net: Net, sizes: Sequence[Size]) -> trt.ITensor:
    """The sizes as one int64 shape tensor."""
    key = tuple(sizes)
    if key not in net.vectors:
        net.vectors[key] = _vector(net, key)
    return net.vectors[key]


def _vector(net: Net, sizes: tuple[Size, ...]) -> trt.ITensor:
    if is_static(sizes):
        return net.weights(torch.tensor(sizes, dtype=torch.int64, device="cpu"))
    parts = [size.raw if isinstance(size, Dim) else vector(net, [size]) for size in sizes]
    return parts[0] if len(parts) == 1 else net.output(net.raw.add_concatenation(parts))


def _floor_div(net: Net, a: Size, b: Size) -> Size:
    """`a // b`, for positive `b`."""
    if same(b, 1):
        return a
    build = _later(Op.FLOOR_DIV, a, b)
    if isinstance(a, Dim) and isinstance(b, int) and not any(w % b for w in a.terms.values()):
        return Dim(net, {u: w // b for u, w in a.terms.items()}, a.offset // b, build)
    divisors = (max(lowest(b), 1), highest(b))
    ends = [x if math.isinf(x) else x // y for x in _range(a) for y in divisors]
    return Dim.opaque(net, min(ends), max(ends), build)


def _range(size: Size) -> tuple[float, float]:
    return lowest(size), highest(size)


def _net_of(*sizes: Size) -> Net:
    return next(size.net for size in sizes if isinstance(size, Dim))


def _later(op: Op, a: Size, b: Size) -> Build:
    net = _net_of(a, b)
    return lambda: net.output(net.raw.add_elementwise(vector(net, [a]), vector(net, [b]), op))
