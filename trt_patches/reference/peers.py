"""Other valid runs of a graph ("peers"), which show how far its results can move without a fault.

Rounding moves most results a little. A decision, such as a comparison or the choice of the top k,
turns the least error into a jump. So the runs that measure rounding all take the same decisions,
and further runs perturb the operands of each decision in both directions, to see what can jump.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import nodes_of, packet_of, tensors_of
from trt_patches.upstream.pytorch import tree_leaves

from .arithmetic import Coarser
from .indices import name_of
from .replay import UNINITIALIZED, Replay

aten = torch.ops.aten
_STEPS = packets(
    """lt le gt ge eq ne isclose sign sgn signbit floor ceil round trunc frac remainder fmod
    floor_divide heaviside bucketize searchsorted histc threshold hardshrink atan2 copysign"""
)
_CHOICES = packets("argmax argmin argsort")
_VALUES_AND_PLACES = packets(
    """topk sort max min kthvalue median mode cummax cummin max_pool2d_with_indices
    max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d"""
)
_WRITES = (aten.index_put.default, aten.scatter.src)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PUSH = 24  # times the median error of a decision's operand: well beyond a correct engine's
_PAIRS = 6  # of pushed runs
_SHAKES = 3


def is_a_decision(node: Node) -> bool:
    if _picks_places(node):
        return True
    if not any(tensor.is_floating_point() for tensor in tensors_of(node.args)):
        return False
    if packet_of(node) is aten._to_copy:
        return node.kwargs.get("dtype", torch.float32) not in _FLOATS
    name = name_of(node.target)
    is_nearest = name.startswith("grid_sampler") and node.args[2:3] == (1,)
    rounds = node.kwargs.get("rounding_mode") is not None or "quantize" in name
    return packet_of(node) in _STEPS or is_nearest or rounds


def _picks_places(node: Node) -> bool:
    places = (u for u in node.users if u.target is operator.getitem and u.args[1] == 1 and u.users)
    return packet_of(node) in _CHOICES or (packet_of(node) in _VALUES_AND_PLACES and any(places))


def _may_jump(node: Node) -> bool:
    return is_a_decision(node) or node.target in _WRITES or packet_of(node) in UNINITIALIZED


@dataclass
class _Decisions:
    """The floating-point operands of each, by its node."""

    taken: dict[Node, list[Tensor]] = field(default_factory=dict)
    errors: dict[Node, list[Tensor]] = field(default_factory=dict)


class Peers:
    """The peer runs for one call. Each run is made when it is first asked for."""

    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], also: Sequence[Node], device: Any
    ) -> None:
        self._module, self._inputs, self._also, self._device = module, inputs, also, device
        self._decisions = _Decisions()
        self._nodes = nodes_of(module)
        has_halves = any(t.dtype in _FLOATS[:2] for t in tensors_of(self._nodes))
        self._wide = torch.float32 if has_halves else torch.float64

    @cached_property
    def coarse(self) -> list[Any]:
        """A run in the graph's own types, rounded wherever an engine may round."""
        with Coarser(None):
            return self._run(_Decides)

    @cached_property
    def exact(self) -> list[Any]:
        """A run in higher precision, with the decisions of the `coarse` run."""
        assert self.coarse is not None
        return self._run(_Wide)

    @cached_property
    def shaken(self) -> list[list[Any]]:
        """Variants of `coarse` that round differently.

        For a small result, one run is a poor sample.
        """
        assert self.coarse is not None
        with Coarser(None):
            return [self._run(_Shaken, seed) for seed in range(_SHAKES)]

    @cached_property
    def pushed(self) -> list[list[Any]]:
        """Higher-precision runs that take other decisions where a correct engine might."""
        assert self.exact is not None
        return list(self._pushed()) if any(map(_may_jump, self._nodes)) else []

    def _pushed(self) -> Iterator[list[Any]]:
        for number in range(2 * _PAIRS):
            try:
                yield self._run(_Pushed, number // 2, (-1) ** number)
            except (IndexError, ValueError):  # an index was pushed out of its range
                continue

    def _run(self, kind: type[_Peer], seed: int = 0, sign: int = 1) -> list[Any]:
        run = kind(self._module, self._device)
        run.decisions, run.wide, run.sign = self._decisions, self._wide, sign
        run.random = torch.Generator(run.device).manual_seed(seed)
        return run.results(self._inputs, self._also)


class _Peer(Replay):
    decisions: _Decisions
    wide: torch.dtype
    random: torch.Generator
    sign: int

    def noise(self, like: Tensor) -> Tensor:
        """Of either sign, and from a half to one in size."""
        even = torch.empty(like.shape, dtype=self.wide, device=like.device)
        even.uniform_(-0.5, 0.5, generator=self.random)
        return (even + even.sign() / 2) * self.sign


def _floats_in(args: Any) -> list[Tensor]:
    return [value for value in args if isinstance(value, Tensor) and value.dtype in _FLOATS]


def _with_floats(args: Any, floats: Sequence[Tensor]) -> list[Any]:
    """Those of another shape are left out: an earlier decision has changed a size."""
    others = dict(zip(map(id, _floats_in(args)), floats, strict=False))
    found = [(value, others.get(id(value), value)) for value in args]
    return [a if a is b or a.shape != b.shape else b.to(a.dtype) for a, b in found]


class _Decides(_Peer):
    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if is_a_decision(node):
            self.decisions.taken[node] = _floats_in(args)
        return super().compute(node, args, kwargs)


class _Shaken(_Peer):
    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if node in self.decisions.taken:
            return super().compute(node, _with_floats(args, self.decisions.taken[node]), kwargs)
        return super().compute(node, map_aggregate(args, self._shaken), kwargs)

    def _shaken(self, value: Any) -> Any:
        """Moves some of the values to a neighbouring float.

        Whole numbers, as in a mask, stay exact.
        """
        if not _floats_in([value]):
            return value
        moved = value * (1 + self.noise(value) * torch.finfo(value.dtype).eps / 2)
        return value.where(value == value.round(), moved.to(value.dtype))


class _Wide(_Peer):
    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        if packet_of(node) is aten.embedding:  # the table is often the largest weight by far
            return self._widened(super().compute(node, args, kwargs))
        wide, options = map_aggregate((args, kwargs), self._widened)
        if is_a_decision(node):
            wide = self.decide(node, wide)
        is_plain = getattr(node.target, "namespace", "aten") in ("aten", "prims")
        if is_plain and node.target is not aten.view.dtype:
            try:
                return self.spoiled(node, wide, super().compute(node, wide, options))
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, NotImplementedError):
                pass  # the operator has no kernel for the wider type
        narrow = [_narrowed(*pair) for pair in zip(wide, node.args, strict=True)]
        return super().compute(node, narrow, kwargs)

    def decide(self, node: Node, args: Any) -> Any:
        taken = self.decisions.taken.get(node, [])
        pairs = zip(_floats_in(args), taken, strict=False)
        self.decisions.errors[node] = [(a - b).abs() for a, b in pairs if a.shape == b.shape]
        return _with_floats(args, taken)

    def spoiled(self, node: Node, args: Any, result: Any) -> Any:
        return result

    def _widened(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not isinstance(dtype, torch.dtype) or dtype not in _FLOATS[:3]:
            return value
        return value.to(self.wide) if isinstance(value, Tensor) else self.wide


def _narrowed(value: Any, argument: Any) -> Any:
    recorded = tensors_of(argument)
    return value.to(recorded[0].dtype) if isinstance(value, Tensor) and recorded else value


class _Pushed(_Wide):
    def decide(self, node: Node, args: Any) -> Any:
        """What was exact in the coarse run stays, but for ties, which may go either way."""
        floats, errors = _floats_in(args), self.decisions.errors.get(node, [])
        pushed = []
        for value, error in zip(floats, errors, strict=False):
            error = error.nan_to_num(0, 0) if error.shape == value.shape else value.new_zeros(())
            push = _PUSH * _usual_error(value, error) + 4 * error
            if _picks_places(node):
                push = (
                    push + (value.abs().nan_to_num(0, 0) + 1e-20) * torch.finfo(self.wide).eps * 8
                )
            pushed.append(value + push * self.noise(value))
        return _with_floats(args, pushed)

    def spoiled(self, node: Node, args: Any, result: Any) -> Any:
        """Where PyTorch leaves the result open, this run gives another."""
        if packet_of(node) in UNINITIALIZED:
            return _spoiled(result, torch.ones_like(result, dtype=torch.bool))
        if node.target in _WRITES:
            return _spoiled(result, _written_twice(node.target, args))
        if packet_of(node) in (aten.topk, aten.sort) and not _floats_in(args[:1]):
            _, places = Replay.compute(self, node, self._untied(args), node.kwargs)
            return result[0], places
        return result

    def _untied(self, args: Any) -> list[Any]:
        return [args[0].double() + self.noise(args[0]) / 4, *args[1:]]


def _usual_error(value: Tensor, error: Tensor) -> Tensor:
    """For each element that has one. In some tensors it grows with the element."""
    is_inexact, size = error > 0, value.abs().nan_to_num(0, 0)
    if not is_inexact.any():
        return torch.zeros_like(size)
    relative = (error / size)[is_inexact].median().clamp(max=1 / _PUSH)
    return is_inexact * (relative * size).maximum(error[is_inexact].median())


def _spoiled(result: Tensor, where: Tensor) -> Tensor:
    other = torch.full_like(result, torch.nan) if result.is_floating_point() else result == 0
    return torch.where(where, other.to(result.dtype), result)


def _written_twice(op: Any, args: Any) -> Tensor:
    counts = torch.zeros_like(args[0], dtype=torch.float32)
    if op is aten.scatter.src:
        counts = counts.scatter_add(args[1], args[2], torch.ones_like(args[2], dtype=counts.dtype))
    elif not any(tree_leaves(args[3:])) and args[2].numel() > 1:  # else the order is of no account
        counts = aten.index_put(counts, args[1], counts.new_ones(()), True)
    return counts > 1
