"""Nodes that repeat a write in PyTorch, on the real tensor."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from trt_patches.fx.marks import VIEW_IN_ATEN
from trt_patches.fx.nodes import value_of

from .reinplace import View, Write

aten = torch.ops.aten
_METHODS = {
    aten.select.int: "select",
    aten.permute.default: "permute",
    aten.unsqueeze.default: "unsqueeze",
    aten.squeeze.dim: "squeeze",
    aten.squeeze.dims: "squeeze",
}


def replay(write: Write, tensor: Node, fetch: Any) -> Node:
    for view in write.path:
        tensor = _view(tensor, view, map_arg(view.args, fetch))
    args = [list(arg) if isinstance(arg, tuple) else arg for arg in map_arg(write.args, fetch)]
    node = tensor.graph.call_function(write.op, (tensor, *args))
    node.meta["val"] = value_of(tensor)
    return node


def _view(tensor: Node, view: View, args: Sequence[Any]) -> Node:
    """Takes the view as eager code does, which is the cheapest way from Python."""
    op = view.op if view.op in (*_METHODS, aten.slice.Tensor) else aten.view.default
    if op is aten.slice.Tensor:
        index = (*[slice(None)] * (args[0] % view.before.dim()), slice(*args[1:]))
        node = tensor.graph.call_function(operator.getitem, (tensor, index))
    else:
        node = tensor.graph.call_method(_METHODS.get(op, "view"), (tensor, *args))
    node.meta.update({"val": view.after, VIEW_IN_ATEN: str(op).removeprefix("aten.")})
    return node
