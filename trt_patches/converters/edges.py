"""Clones, casts and outputs at the edge of an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from .. import upstream
from ..edits import Edits
from ..graph import value_of
from ..network import HELD, Tensor
from ..upstream import interpreter
from .register import Call, register


def same_values(call: Call, x: Tensor, **options: Any) -> Tensor:
    """Every result is cast to PyTorch's type on its way out, so nothing is left to do."""
    return x


def _stays_on_device(node: Node, settings: Any) -> bool:
    """A cast that also moves is let in, since the stock converter takes it inside an engine."""
    return "dtype" in node.kwargs or value_of(node).device == value_of(node.args[0]).device


def _distinct_outputs(inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
    """An output needs a tensor of its own, of the promised type."""
    outputs = list(args[0]) if isinstance(args[0], (list, tuple)) else [args[0]]
    net = interpreter.network(owner, "output")
    dtypes = interpreter.output_dtypes(owner)
    taken = interpreter.aliased_tensors(owner)
    for number, raw in enumerate(outputs):
        if not isinstance(raw, trt.ITensor):
            continue
        tensor = net.wrap(raw)
        if dtypes and len(dtypes) == len(outputs) and dtypes[number] in HELD and tensor.is_held:
            tensor = tensor.cast(dtypes[number])
        if tensor.raw.is_network_input or any(tensor.raw is other for other in taken):
            tensor = tensor.copy()
        outputs[number] = tensor.raw
        taken.append(tensor.raw)
    return inner(owner, target, (tuple(outputs),), kwargs)


def install(edits: Edits) -> None:
    # The stock validators change their verdict once partitioning has put a node at an edge.
    aten = torch.ops.aten
    register(edits, aten.clone.default, same_values, stock=lambda node: True)
    register(edits, aten._to_copy.default, same_values, _stays_on_device, stock=lambda node: True)
    edits.intercept(upstream.hook("interpreter").output, _distinct_outputs)
