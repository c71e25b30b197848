"""The network under construction: names its layers and makes tensors from nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache

import tensorrt as trt
import torch

from .dtypes import TO_TRT
from .size import INFINITY, Dim, Size, highest
from .tensor import Tensor

ConstantMaker = Callable[[torch.Tensor, str], trt.ITensor]


class Net:
    """Adds the layers of one operator. Their names depend only on `name` and their order."""

    def __init__(
        self, raw: trt.INetworkDefinition, name: str, make_constant: ConstantMaker
    ) -> None:
        self.raw, self.name = raw, name
        self._make_constant = make_constant
        self._numbers = itertools.count()
        self._vectors: dict[tuple[Size, ...], trt.ITensor] = {}

    @property
    def strongly_typed(self) -> bool:
        return bool(self.raw.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def output(self, layer: trt.ILayer | None) -> trt.ITensor:
        """Names a finished layer and returns its result."""
        if layer is None:
            raise RuntimeError("TensorRT refused a layer")
        layer.name = f"[{layer.type.name}]-[trt_patches]-[{self._fresh_name()}]"
        return layer.get_output(0)

    def wrap(self, raw: trt.ITensor) -> Tensor:
        """A tensor of which only what TensorRT reports is known."""
        shape = cache(lambda: self.output(self.raw.add_shape(raw)))

        def size(axis: int) -> Size:
            def build() -> trt.ITensor:
                return self.output(self.raw.add_slice(shape(), (axis,), (1,), (1,)))

            return Dim.opaque(self, 0, INFINITY, build)

        return Tensor(self, raw, [n if n >= 0 else size(i) for i, n in enumerate(raw.shape)])

    def constant(self, value: torch.Tensor, name: str | None = None) -> Tensor:
        """uint8 becomes int32, as in `Tensor.widened`."""
        value = value.int() if value.dtype == torch.uint8 else value
        if value.numel() == 0:
            return self.full(tuple(value.shape), 0, value.dtype)
        return Tensor(self, self._make_constant(value, name or self._fresh_name()), value.shape)

    def scalar(self, value: float | Dim, dtype: torch.dtype) -> Tensor:
        if isinstance(value, Dim):
            return Tensor(self, value.raw, (1,)).reshape(()).cast(dtype)
        exact = torch.float64 if isinstance(value, float) else torch.int64
        return self.constant(torch.tensor(value, dtype=exact, device="cpu").to(dtype))

    def full(self, shape: Sequence[Size], value: float | Dim, dtype: torch.dtype) -> Tensor:
        return self.scalar(value, dtype).broadcast_to(shape)

    def iota(self, length: Size) -> Tensor:
        """0, 1, ... up to `length`: int32 unless the length is known to need more."""
        dtype = torch.int64 if 2**31 <= highest(length) < INFINITY else torch.int32
        layer = self.raw.add_fill((0,), trt.FillOperation.LINSPACE, TO_TRT[dtype])
        layer.set_input(0, self.vector([length]))
        layer.set_input(1, self.scalar(0, dtype).raw)
        layer.set_input(2, self.constant(torch.ones(1, dtype=dtype, device="cpu")).raw)
        return Tensor(self, self.output(layer), (length,))

    def vector(self, sizes: Sequence[Size]) -> trt.ITensor:
        """The sizes as one int64 shape tensor."""
        key = tuple(sizes)
        if key not in self._vectors:
            self._vectors[key] = self._vector(key)
        return self._vectors[key]

    def _vector(self, sizes: tuple[Size, ...]) -> trt.ITensor:
        if all(isinstance(size, int) for size in sizes):
            return self.constant(torch.tensor(sizes, dtype=torch.int64, device="cpu")).raw
        parts = [size.raw if isinstance(size, Dim) else self.vector([size]) for size in sizes]
        return parts[0] if len(parts) == 1 else self.output(self.raw.add_concatenation(parts))

    def _fresh_name(self) -> str:
        return f"{self.name}#{next(self._numbers)}"
