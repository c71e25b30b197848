"""Lets a patch's case look at the networks that it compiles to. A timing would vary by machine."""

from __future__ import annotations

from typing import Any

import tensorrt as trt
from torch.fx import Node

from trt_patches import upstream
from trt_patches.network.net import kind_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits


def layer_ranks(case: Case, compile: Compile, kind: trt.LayerType) -> set[int]:
    """The ranks of the results of all layers of that kind."""
    ranks: set[int] = set()

    def watch(inner: Any, owner: Any, node: Node) -> Any:
        result, net = inner(owner, node), owner.ctx.net
        layers = map(net.get_layer, range(net.num_layers))
        ranks.update(len(each.get_output(0).shape) for each in layers if kind_of(each) == kind)
        return result

    with Edits() as edits:
        edits.intercept(upstream.hook("run_node"), watch)
        compile(case)
    return ranks
