"""Keeps TensorRT from a fusion that loses a linear layer's bias.

Where the result of `relu(linear(x))` or `gelu(linear(x))` is multiplied, TensorRT's compiler moves
the bias and the activation into the product, and leaves the bias with a factor of 0. Negating twice
in between is exact and costs nothing, and the compiler does not see through it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.barriers import negated_twice
from trt_patches.fx.families import BIASED_PRODUCTS, MATRIX_PRODUCTS, PRODUCTS, packets
from trt_patches.fx.nodes import maker_of, packet_of, readers_of
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route

PATCH = Patch(
    fault="A linear layer loses its bias where its ReLU or GELU is then multiplied, as in GEGLU, "
    "ReGLU and squared ReLU, or goes into `topk` or `softplus`.",
    fix="Prevents the TensorRT fusion that loses the bias.",
    symptoms=("expected 'header' saw ''", "Failed to create execution context"),
)

aten = torch.ops.aten
_HARMLESS = PRODUCTS | packets(
    "add cat native_layer_norm _softmax sym_size _assert_tensor_metadata"
)


def _is_biased_product(node: Node) -> bool:
    if packet_of(node) is aten.add:
        return any(packet_of(maker_of(term)) in MATRIX_PRODUCTS for term in node.all_input_nodes)
    is_linear = packet_of(node) is aten.linear and len(node.all_input_nodes) > 2
    return is_linear or packet_of(node) in BIASED_PRODUCTS


def _may_be_multiplied(node: Node) -> bool:
    """Many converters begin with a multiplication, such as those of `topk` and `softplus`."""
    return not all(map(_is_harmless, readers_of(node)))


def _is_harmless(reader: Node) -> bool:
    is_quantizer = "quantize" in str(reader.target)
    return reader.op == "output" or is_quantizer or packet_of(reader) in _HARMLESS


def _check(activation: Node) -> Match | None:
    is_biased = _is_biased_product(maker_of(activation.all_input_nodes[0]))
    return Match(activation) if is_biased and _may_be_multiplied(activation) else None


RULE = Rule(calls_of(packets("relu gelu")), _check, negated_twice, Purpose.GUARD)


def not_needed() -> str | None:
    return (
        None if upstream.does("fusion of gated activations") else "this TensorRT has no such fusion"
    )


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD, RULE)


class _Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)
        nn.init.normal_(self.up.bias)

    def forward(self, x: Tensor) -> Tensor:
        gated: Tensor = self.down(F.relu(self.up(x)) * x)
        return gated


def cases() -> list[Case]:
    samples = [(torch.randn(36, 64).half(),)]
    return [Case("a gated layer with biases", _Gated().half(), samples, needs_gpu=True)]
