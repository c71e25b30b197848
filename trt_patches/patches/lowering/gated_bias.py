"""Keeps TensorRT from a fusion that loses a linear layer's bias.

Where the result of `relu(linear(x))` or `gelu(linear(x))` is multiplied, its compiler moves the
bias and the activation into the product, and leaves the bias with a factor of 0. Negating twice in
between is exact and costs nothing, and the compiler does not see through it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.emit import emit
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import packet_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="A linear layer loses its bias where its ReLU or GELU is then multiplied, as in GEGLU, "
    "ReGLU and squared ReLU.",
    fix="Keeps TensorRT from that fusion.",
    symptoms=("expected 'header' saw ''", "Failed to create execution context"),
)

aten = torch.ops.aten
_PASSING = packets(
    "view reshape _reshape_copy clone alias squeeze unsqueeze permute expand _to_copy"
)
_PRODUCTS = packets("linear matmul mm bmm")


def _source(node: Node) -> Node:
    return _source(node.all_input_nodes[0]) if packet_of(node) in _PASSING else node


def _is_biased_product(node: Node) -> bool:
    if packet_of(node) is aten.add:
        return any(packet_of(_source(term)) in _PRODUCTS for term in node.all_input_nodes)
    is_linear = packet_of(node) is aten.linear and len(node.all_input_nodes) > 2
    return is_linear or packet_of(node) in (aten.addmm, aten.baddbmm)


def _is_multiplied(node: Node) -> bool:
    return any(
        packet_of(user) in (aten.mul, aten.pow)
        or (packet_of(user) in _PASSING and _is_multiplied(user))
        for user in node.users
    )


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    for node in [n for n in gm.graph.nodes if packet_of(n) in (aten.relu, aten.gelu)]:
        if _is_multiplied(node) and _is_biased_product(_source(node.all_input_nodes[0])):
            journal.note(__name__)
            users = list(node.users)
            with gm.graph.inserting_before(node.next):
                same = emit(node, aten.neg.default, emit(node, aten.neg.default, node))
            for user in users:
                user.replace_input_with(node, same)
    return inner(gm, *args, **kwargs)


def not_needed() -> str | None:
    return None if upstream.tensorrt_at_least("11.0") else "this TensorRT has no such fusion"


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("post_lowering"), _lower)


class _Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(64, 64), nn.Linear(64, 64)
        nn.init.normal_(self.gate.bias)

    def forward(self, x: Tensor) -> Tensor:
        gated: Tensor = F.gelu(self.gate(x)) * self.up(x)
        return gated


def cases() -> list[Case]:
    samples = [(torch.randn(36, 64).half(),)]
    return [Case("a gated layer with biases", _Gated().half(), samples, needs_gpu=True)]
