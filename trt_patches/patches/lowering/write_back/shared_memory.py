"""Refuses a call in which a written tensor overlaps another, which a pure graph cannot express."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule

from trt_patches.patching.hooks import PreHook
from trt_patches.upstream.pytorch import (
    argument_layouts,
    is_being_traced,
    leaves_as_in,
    tree_leaves,
)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors share an element.

    The test is exact, so interleaved views of one tensor do not count. No memory is read.
    """
    return a.device == b.device and bool(np.shares_memory(_layout(a), _layout(b)))


def _layout(tensor: torch.Tensor) -> Any:
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, True),
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * width for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class SharedMemoryCheck(PreHook):
    """A forward pre-hook. `written` has positions among the inputs, which the buffers follow."""

    def __init__(
        self, inputs: Sequence[str], buffers: Sequence[str], written: Collection[int], codegen: Any
    ) -> None:
        self._names, self._buffers, self._written = [*inputs, *buffers], buffers, written
        nesting = getattr(codegen, "pytree_info", None)  # torch.compile's graphs have none
        self._layouts = argument_layouts(nesting.in_spec) if nesting else None
        self._cleared: Any = None  # the addresses at the last call that had no overlap

    def __call__(self, module: GraphModule, args: Any, kwargs: Any) -> None:
        if is_being_traced():
            return
        flat = not kwargs and all(isinstance(arg, torch.Tensor) for arg in args)
        values = list(args) if flat else self._flattened(module, args, kwargs)
        values += map(module.get_buffer, self._buffers)
        tensors = {i: t for i, t in enumerate(values) if isinstance(t, torch.Tensor)}
        if len({t.untyped_storage().data_ptr() for t in tensors.values()}) < len(tensors):
            self._compare(tensors)

    def _flattened(self, module: GraphModule, args: Any, kwargs: Any) -> list[Any]:
        if kwargs:
            args = tuple(inspect.signature(module.forward).bind(*args, **kwargs).arguments.values())
        return tree_leaves(args) if self._layouts is None else leaves_as_in(self._layouts, args)

    def _compare(self, tensors: dict[int, torch.Tensor]) -> None:
        places = [(t.data_ptr(), t.shape, t.stride()) for t in tensors.values()]
        if places == self._cleared:
            return
        for written in self._written:
            for other, tensor in tensors.items():
                if other != written and overlap(tensors[written], tensor):
                    raise ValueError(
                        f"the model writes to {self._names[written]}, which shares memory with "
                        f"{self._names[other]} in this call. A compiled module needs them apart: "
                        "pass a clone"
                    )
        self._cleared = places
