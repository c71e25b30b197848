"""Inputs for a graph at any of its sizes: the user's examples resized, or else generated data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.nodes import tensors_of, value_of
from trt_patches.upstream.pytorch import expression_of

from .indices import index_uses, name_of
from .sizes import Sizes, evaluated

_OPERANDS = ("remainder", "fmod", "floor_divide", "bitwise_left_shift", "bitwise_right_shift")
_COMPARISONS = ("lt", "le", "gt", "ge")
_COUNTS = ("cumsum", "sum")  # of a mask, whose own values are no indices
_ANY_OPERAND = 30
# Each attempt is more conservative than the last: whether floats are positive, and the integers'
# range.
_ATTEMPTS = ((False, 0, math.inf), (True, 0, math.inf), (True, 0, 2), (True, 0, 1), (True, 1, 2))


def example_in(given: Any) -> Tensor | None:
    """The example value of a tensor or an `Input`.

    Torch-TensorRT fills an `Input` with values from 0 to 1, unless it was given an example.
    """
    if isinstance(given, Tensor):
        return given
    held = getattr(given, "torch_tensor", None)
    if not isinstance(held, Tensor) or held.is_meta or held.is_complex():
        return None
    return held if ((held.float() - 0.5).abs() > 0.5).any() else None


class Data:
    """`examples` has an entry for each placeholder: a value, or None."""

    def __init__(self, inputs: Sequence[Node], examples: Sequence[Any], device: Any) -> None:
        self.recorded = [value_of(node) for node in inputs]
        self.examples = [
            example if _fits(example, value) else None
            for example, value in zip(examples, self.recorded, strict=True)
        ]
        self._bounds = [_bounds(node) for node in inputs]
        self._random = torch.Generator(device).manual_seed(0)
        self._device = device
        # A model may be exported on the CPU and then be called on the GPU.
        self._moves = not any(tensor.is_cuda for tensor in tensors_of(self.recorded))

    @property
    def has_examples(self) -> bool:
        return any(isinstance(example, Tensor) for example in self.examples)

    @property
    def has_dull_examples(self) -> bool:
        """Whether one has the same value everywhere, which can hide a fault."""
        return any(map(_is_constant, self.examples))

    def attempts(self, sizes: Sizes, as_given: bool = False) -> Iterator[list[Any]]:
        """Inputs to try in turn, until the graph accepts some.

        Earlier attempts keep more of the examples.
        """
        varied = [None if _is_constant(example) else example for example in self.examples]
        kept = [] if as_given or not self.has_dull_examples else [varied]
        for examples in [*kept, self.examples] if self.has_examples else []:
            yield self._inputs(sizes, examples, *_ATTEMPTS[0])
        for attempt in _ATTEMPTS:
            yield self._inputs(sizes, [None] * len(self.examples), *attempt)

    def are_own(self, inputs: Sequence[Any]) -> bool:
        """Whether all the integers among them are the user's own."""
        return all(
            isinstance(example, Tensor) and torch.equal(value, example.to(value.device))
            for value, example in zip(inputs, self.examples, strict=True)
            if _holds_integers(value)
        )

    def _inputs(
        self, sizes: Sizes, examples: Sequence[Any], positive: bool, low: int, stop: float
    ) -> list[Any]:
        inputs = []
        for value, example, bounds in zip(self.recorded, examples, self._bounds, strict=True):
            if not isinstance(value, Tensor):
                inputs.append(_number(value, sizes))
                continue
            shape = [evaluated(size, sizes) for size in value.shape]
            if example is not None and (example.numel() or 0 in shape):
                made = self._resized(example.detach().to(self._device), shape)
            elif value.is_floating_point() or value.is_complex():
                made = self._floats(shape, value.is_complex(), positive)
            else:
                ends = [evaluated(bound, sizes) for bound in bounds] or [_natural_stop(value)]
                made = self._integers(shape, low, max(int(min(*ends, stop)), low + 1))
            inputs.append(made.to(self._device if self._moves else value.device, value.dtype))
        return inputs

    def _resized(self, example: Tensor, shape: Sequence[int]) -> Tensor:
        """Cut or repeated, so that token ids and masks stay valid.

        Repeated floats are scaled at random, or else a kernel that read the wrong row would pass.
        Whole numbers among them may be a mask's, and so stay.
        """
        for axis, length in enumerate(shape):
            own = example.shape[axis]
            if length <= own:
                example = example.narrow(axis, 0, length)
                continue
            places = torch.arange(length, device=example.device) % own
            example = example.index_select(axis, places)
            if example.is_floating_point() and example.itemsize > 1:
                added = example.narrow(axis, own, length - own)
                factors = torch.empty_like(added).uniform_(0.5, 1, generator=self._random)
                added.mul_(factors.masked_fill_(added == added.round(), 1))
        return example

    def _floats(self, shape: Sequence[int], is_complex: bool, positive: bool) -> Tensor:
        dtype = torch.complex64 if is_complex else torch.float32
        made = torch.empty(shape, dtype=dtype, device=self._device)
        draw = made.uniform_ if positive else made.normal_
        return draw(generator=self._random)

    def _integers(self, shape: Sequence[int], low: int, stop: int) -> Tensor:
        """Indices differ where they can, since writes to one place have no defined order."""
        count = math.prod(shape)
        order = torch.randperm(max(count, stop - low), generator=self._random, device=self._device)
        made = (order[:count] % (stop - low) + low).reshape(shape)
        if (low, stop) == (0, 2) and count and shape and shape[-1] > 1:
            made[..., 0], made[..., -1] = 1, 0  # a mask hides no whole row, whichever way it goes
        return made


def _number(recorded: Any, sizes: Sizes) -> Any:
    if isinstance(recorded, torch.SymInt):
        return evaluated(recorded, sizes)
    return 1.0 if isinstance(recorded, torch.SymFloat) else recorded


def _fits(example: Any, recorded: Any) -> bool:
    if not isinstance(example, Tensor) or not isinstance(recorded, Tensor) or example.is_meta:
        return False
    return (example.dtype, example.dim()) == (recorded.dtype, recorded.dim()) and all(
        not isinstance(size, int) or size == length
        for size, length in zip(recorded.shape, example.shape, strict=True)
    )


def _is_constant(example: Any) -> bool:
    if not isinstance(example, Tensor) or example.numel() < 2:
        return False
    return bool((example == example[(0,) * example.dim()]).all())


def _holds_integers(value: Any) -> bool:
    return isinstance(value, Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    )


def _natural_stop(recorded: Tensor) -> int:
    """Treats 8-bit integers as an image, and other integers that index nothing as a mask."""
    return torch.iinfo(recorded.dtype).max + 1 if recorded.dtype in (torch.uint8, torch.int8) else 2


def _bounds(node: Node) -> list[Any]:
    """The sizes of all that an integer input indexes, or is compared with as a length."""
    known = {s for n in node.graph.find_nodes(op="placeholder") for s in _symbols(value_of(n))}
    bounds, seen = [], {node}
    pending = [(node, 0)] if _holds_integers(value_of(node)) else []
    while pending:
        source, offset = pending.pop()  # what has been added to the input on the way
        value = value_of(source)
        for user in source.users:
            name = name_of(user.target)
            uses = index_uses(user.target, value_of(user.args))
            found = [size - offset for indices, size, _ in uses if indices is value]
            if name in _OPERANDS:
                found = [_ANY_OPERAND]
            elif name in _COMPARISONS and len(tensors_of(user.args)) == 2:
                found = list(value_of(user).shape[-1:])
            bounds += [size for size in found if _symbols(size) <= known]
            passes_on = not found and name not in _COUNTS and _holds_integers(value_of(user))
            if passes_on and user not in seen:
                seen.add(user)
                added = user.args[1] if name == "add" and isinstance(user.args[1], int) else 0
                pending.append((user, offset + added))
    return bounds


def _symbols(value: Any) -> set[Any]:
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return {s for n in sizes if isinstance(n, torch.SymInt) for s in expression_of(n).free_symbols}
