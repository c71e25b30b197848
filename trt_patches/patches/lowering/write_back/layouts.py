"""Keeps a tensor's strides through decomposition where they decide what a write reaches.

`reshape` and `contiguous` give a view or a copy according to the strides, and decompositions such
as that of `zeros_like` do not preserve them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches.fx.aliases import example_of, is_strided, written_bases
from trt_patches.fx.emit import emit
from trt_patches.upstream.pytorch import hint_of

aten = torch.ops.aten


def keep_layouts(gm: GraphModule) -> bool:
    """Takes an exported graph or one of Dynamo's, and returns whether it changed."""
    changed = False
    for part in gm.modules():
        if isinstance(part, GraphModule) and (bases := _bases_at_risk(part)):
            for base in bases:
                _pin(base)
            part.recompile()
            changed = True
    return changed


def _bases_at_risk(gm: GraphModule) -> list[Node]:
    bases = written_bases(gm).after_a_reshape
    computed = (node for node in bases if node.op not in ("placeholder", "get_attr"))
    return [node for node in computed if is_strided(example_of(node))]


def _pin(base: Node) -> None:
    """Where the strides have survived, `contiguous` does nothing."""
    strides = [n if isinstance(n, int) else hint_of(n) for n in example_of(base).stride()]
    order = sorted(range(len(strides)), key=lambda axis: -(strides[axis] or 0))
    steps: list[tuple[Any, ...]] = [(aten.contiguous.default,)]
    if None in strides:
        return
    if order != sorted(order):
        back = [order.index(axis) for axis in sorted(order)]
        steps = [(aten.permute.default, order), *steps, (aten.permute.default, back)]
    readers, pinned = list(base.users), base
    with base.graph.inserting_before(base.next):
        for op, *args in steps:
            if "val" in base.meta:
                pinned = emit(base, op, pinned, *args)
            else:
                pinned = base.graph.call_function(op, (pinned, *args))
    for reader in readers:
        reader.replace_input_with(base, pinned)
    base.name, pinned.name = pinned.name, base.name  # a program's signature names its outputs
