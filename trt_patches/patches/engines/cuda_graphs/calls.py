"""Sorts the calls of a module into kinds, whose members can share a CUDA graph."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from trt_patches.upstream.pytorch import tree_flatten, tree_leaves, tree_unflatten

from .capture import CONSTANTS, Capture, Contexts

_MOST_COPIED = 2**24  # bytes of one input


class Call(NamedTuple):
    inputs: Sequence[Any]
    layout: Any  # the keywords' names, or how the inputs are nested
    key: tuple[Any, ...] | None  # of its kind. A call with an input of an unknown class has none.

    def arguments(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with those values for the inputs."""
        if not isinstance(self.layout, tuple):
            args, kwargs = tree_unflatten(values, self.layout)
            return args, kwargs
        count = len(values) - len(self.layout)
        return values[:count], dict(zip(self.layout, values[count:], strict=True))


def call_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    inputs, names = (*args, *kwargs.values()), tuple(kwargs)
    if key := _key(inputs, names):
        return Call(inputs, names, key)
    leaves, layout = tree_flatten((args, kwargs))
    return Call(leaves, layout, _key(leaves, layout))


def _key(inputs: Sequence[Any], layout: Any) -> tuple[Any, ...] | None:
    """Under torch.compile every weight is an input, and its identity is the cheapest to read."""
    parts = [id(x) if type(x) is Parameter else _described(x) for x in inputs]
    return None if None in parts else (layout, *parts)


def _described(x: Any) -> tuple[Any, ...] | None:
    if type(x) is Tensor:
        return x.shape, x.dtype, x.device
    return (type(x), repr(x)) if type(x) in CONSTANTS else None


class Kind:
    """The calls with one set of sizes, types and constants.

    Inputs that are small and only read are copied to tensors of the graph's own. All others are
    used in place, so each set of their addresses has its own graph.
    """

    def __init__(self, call: Call, result: Any, written: Collection[int], gpu: int) -> None:
        """`written` has the identity of each input that the call writes to."""
        plain = {place: x for place, x in enumerate(call.inputs) if type(x) is Tensor}
        weights = {place: x for place, x in enumerate(call.inputs) if type(x) is Parameter}
        self.lost_weights: list[Any] = []  # after which another weight may have the same identity
        self._weights = {place: ref(x, self.lost_weights.append) for place, x in weights.items()}
        self.copied = [
            place for place, x in plain.items() if id(x) not in written and x.nbytes <= _MOST_COPIED
        ]
        self._in_place = [place for place in plain if place not in self.copied]
        here = torch.device("cuda", gpu)
        self.is_suitable = all(x.device == here for x in (*plain.values(), *weights.values()))
        outputs = (x for x in tree_leaves(result) if isinstance(x, Tensor) and id(x) not in written)
        self.copied_bytes = sum(x.nbytes for x in (*outputs, *map(plain.__getitem__, self.copied)))
        self.forget()

    def forget(self) -> None:
        self.seen = Counter[Any]()  # calls with no graph, by their addresses
        self.captures: OrderedDict[Any, Capture] = OrderedDict()  # by the same
        self.contexts: Contexts = {}
        self.replays = 0
        self.first_capture = self.renewal = math.inf  # by the monotonic clock

    def addresses(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        used = [(inputs[place].data_ptr(), inputs[place].stride()) for place in self._in_place]
        return *used, *map(Tensor.data_ptr, map(inputs.__getitem__, self._weights))
