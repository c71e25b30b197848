"""Pads the values of attention that a model writes as two products, in half precision."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import is_dynamic, maker_of, packet_of, value_of
from trt_patches.network import HALVES
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route

PATCH = Patch(
    fault="Attention that is written as two products with `masked_fill` fails the build in half "
    "precision, unless the width of its heads is a multiple of 8.",
    fix="Pads the values to such a width.",
    symptoms=("CHECK(op->input_layouts().size() > idx) failed",),
)

_ALIGNMENT = 8


def _check(product: Node) -> Match | None:
    weights, values = maker_of(product.args[0]), value_of(product.args[1])
    if packet_of(weights) not in packets("_softmax softmax") or values.dtype not in HALVES:
        return None
    is_masked = packet_of(maker_of(weights.args[0])) in packets("where masked_fill")
    if not is_masked or values.dim() < 3 or is_dynamic(width := values.shape[-1]):
        return None
    return Match(*product.args) if width % _ALIGNMENT else None


def _with_padded_values(weights: Tensor, values: Tensor) -> Tensor:
    width = values.shape[-1]
    return (weights @ F.pad(values, (0, -width % _ALIGNMENT)))[..., :width]


RULE = Rule(calls_of(packets("matmul bmm")), _check, _with_padded_values, Purpose.SPEED)


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "only TensorRT-RTX is known to fail"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD, RULE)


def _attend(q: Tensor, k: Tensor, v: Tensor, is_seen: Tensor) -> Tensor:
    scores = (q @ k.mT * 0.25).masked_fill(~is_seen[:, None, None], -torch.inf)
    return scores.softmax(-1) @ v


def cases() -> list[Case]:
    sample = (
        *(torch.randn(2, 4, 12, 10).half() for _ in range(3)),
        torch.arange(24).view(2, 12) < 20,
    )
    return [Case("heads of width 10", _attend, [sample])]
