"""The network under construction: names its layers and holds its constants."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable

import tensorrt as trt
import torch

ConstantMaker = Callable[[torch.Tensor, str], trt.ITensor]
_KIND = trt.ILayer.type
_MARK = "[trt_patches]"  # in the name of each of our layers


class Net:
    """Adds the layers of one operator. Their names depend only on `name` and their order."""

    def __init__(
        self, raw: trt.INetworkDefinition, name: str, make_constant: ConstantMaker
    ) -> None:
        self.raw, self.name = raw, name
        self.vectors: dict[Hashable, trt.ITensor] = {}  # shape tensors, made once each
        self._make_constant = make_constant
        self._numbers = itertools.count()

    def output(self, layer: trt.ILayer | None) -> trt.ITensor:
        """Names a finished layer and returns its result."""
        if layer is None:
            raise RuntimeError("TensorRT refused a layer")
        layer.name = f"[{kind_of(layer).name}]-{_MARK}-[{self._fresh_name()}]"
        return layer.get_output(0)

    def weights(self, value: torch.Tensor, name: str | None = None) -> trt.ITensor:
        return self._make_constant(value, name or self._fresh_name())

    def _fresh_name(self) -> str:
        return f"{self.name}#{next(self._numbers)}"


def kind_of(layer: trt.ILayer) -> trt.LayerType:
    """An activation's or a pooling layer's own `type` hides this one."""
    return _KIND.fget(layer)
