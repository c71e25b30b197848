"""Keeps work in float32 out of the kernel of a bfloat16 linear layer.

TensorRT-RTX 1.4 returns NaN from such a kernel. It widens the operand of most functions by itself,
so only arithmetic and a few simple activations may stay in the epilogue.
"""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.barriers import behind_a_selection
from trt_patches.fx.epilogues import ahead, is_a_linear_layer
from trt_patches.fx.families import BIASED_PRODUCTS, MATRIX_PRODUCTS, RESHAPES, packets
from trt_patches.fx.nodes import packet_of, value_of
from trt_patches.patching.case import Case, length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route

PATCH = Patch(
    fault="On TensorRT-RTX 1.4, a bfloat16 linear layer that is followed by GELU can return NaN.",
    fix="Computes the activation in a kernel of its own, on 1.5 too.",
)

_PLAIN = RESHAPES | packets("add sub mul div neg relu sigmoid silu clone") | {operator.getitem}
_MEANS = packets("mean sum")


def _is_squared_for_a_norm(node: Node) -> bool:
    """An RMS norm widens its input too, but in the kernel that reduces it."""
    return any(packet_of(user) in _MEANS for each in (node, *node.users) for user in each.users)


def _check(product: Node) -> Match | None:
    if value_of(product).dtype != torch.bfloat16 or not is_a_linear_layer(product):
        return None
    epilogue = ahead(product, lambda node: not _is_squared_for_a_norm(node)) - {product}
    return Match(product) if any(packet_of(node) not in _PLAIN for node in epilogue) else None


RULE = Rule(calls_of(MATRIX_PRODUCTS | BIASED_PRODUCTS), _check, behind_a_selection, Purpose.GUARD)


def not_needed() -> str | None:
    is_prone = upstream.is_rtx() and not upstream.does("float32 in a bfloat16 epilogue")
    return None if is_prone else "only TensorRT-RTX before 1.6 is known to have the fault"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


class _FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(F.gelu(self.up(self.mix(x))))
        return result


def cases() -> list[Case]:
    samples = [(torch.randn(rows, 17, 64).bfloat16(),) for rows in (3, 2)]
    model = _FeedForward().bfloat16()
    return [Case("a feed-forward block in bfloat16", model, samples, length(8), needs_gpu=True)]
