"""Under torch.compile, reads each dynamic size off a tensor that has it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.fx.nodes import known_equal
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Under torch.compile, a dynamic tensor that arrives in a dict, in `*args` or as an "
    "attribute crashes the backend.",
    fix="Finds each size by its symbol, whatever the tensor's name.",
    last="2.11",
    symptoms=("'DictGetItemSource' object has no attribute 'local_name'",),
)


def _read_sizes(inner: Callable[..., Any], gm: GraphModule) -> GraphModule:
    inputs = {n: n.meta.get("example_value") for n in gm.graph.find_nodes(op="placeholder")}
    tensors = {node: value for node, value in inputs.items() if isinstance(value, torch.Tensor)}
    for node, size in inputs.items():
        if isinstance(size, torch.SymInt):
            places = (
                (tensor, axis)
                for tensor, value in tensors.items()
                for axis, other in enumerate(value.shape)
                if known_equal(size, other)
            )
            if place := next(places, None):
                with gm.graph.inserting_after(list(inputs)[-1]):
                    read = gm.graph.call_function(torch.ops.aten.sym_size, place)
                node.replace_all_uses_with(read)
                compilation.note(__name__)
    gm.recompile()
    return gm


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("sizes_from_tensors"), _read_sizes)


def cases() -> list[Case]:
    samples = [({"ids": torch.ones(2, n)},) for n in (5, 7, 9)]
    return [
        Case(
            "a dynamic tensor in a dict",
            lambda batch: batch["ids"].view(-1, batch["ids"].shape[1]) * 2,
            samples,
            frontend="torch.compile",
        )
    ]
