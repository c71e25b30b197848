"""`is_causal` with more or fewer keys than queries."""

from __future__ import annotations

from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import known_equal, packet_of, tensors_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream import interpreter

PATCH = Patch(
    fault="`is_causal` aligns the last query with the last key, where PyTorch aligns the first "
    "with the first. That is silently wrong if their lengths differ.",
    fix="Aligns the mask as PyTorch does.",
    first="2.14",
    last="2.14",
)


def _is_aligned_at_the_start(node: Node) -> bool:
    """Whether the mask is aligned at the first key, in a case where the alignment matters.

    PyTorch's flash kernel, when called directly, aligns at the last key.
    """
    kernel = packet_of(node)
    if kernel not in ATTENTION or kernel is torch.ops.aten._scaled_dot_product_flash_attention:
        return False
    lengths = [part.shape[-2] for part in tensors_of(node.args[:2])]
    return len(lengths) < 2 or not known_equal(*lengths)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    net = interpreter.current().ctx.net
    first = net.num_layers
    result = convert(args)
    for layer in map(net.get_layer, range(first, net.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_OUTPUT:
            layer.__class__ = trt.IAttentionOutputLayer  # the network gives only the base class
            if layer.attention.causal_kind == trt.CausalMaskKind.LOWER_RIGHT:
                compilation.note(__name__)
                layer.attention.causal_kind = trt.CausalMaskKind.UPPER_LEFT
    return result


def install(edits: Edits) -> None:
    adapt(edits, _is_aligned_at_the_start, _adapt)


def cases() -> list[Case]:
    return [
        Case(
            "causal attention to more keys than queries",
            lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True),
            [(torch.randn(2, 4, 3, 32).half(), torch.randn(2, 4, 8, 32).half())],
            options={"use_fp32_acc": False},  # or there is no attention layer
            may_fall_back=not upstream.does("causal masks that are not square"),
        )
    ]
