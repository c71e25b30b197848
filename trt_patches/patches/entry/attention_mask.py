"""Stops an attention mask from being taken for a causal one unless the user says so."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import set_defaults
from trt_patches.upstream import entries

PATCH = Patch(
    fault="`attn_bias_is_causal` defaults to True, which turns a padding mask into a causal one.",
    fix='The default becomes "proven" where the release has it, else False.',
)

Inner = Callable[..., Any]
_OPTION = "attn_bias_is_causal"


def _drop_unused_statistics(inner: Inner, gm: GraphModule, settings: Any) -> Any:
    """The converter declines attention that asks for log-sum-exp, even if nothing reads it.

    The stock pass clears that request only where it also drops the mask.
    """
    target = torch.ops.aten._scaled_dot_product_efficient_attention.default
    for node in gm.graph.find_nodes(op="call_function", target=target):
        unread = all(
            u.target is operator.getitem and (u.args[1] == 0 or not u.users) for u in node.users
        )
        if unread and len(node.args) > 4:
            node.update_arg(4, False)
        compilation.note(
            __name__, node.args[3] is not None and getattr(settings, _OPTION) is not True
        )
    return inner(gm, settings)


def not_needed() -> str | None:
    return None if upstream.has("force_causal") else "this build keeps every mask"


def install(edits: Edits) -> None:
    default = "proven" if upstream.has("prove_causal") else False
    set_defaults(edits, (*entries.DYNAMO, "backend_options"), {_OPTION: default})
    edits.intercept(upstream.hook("force_causal"), _drop_unused_statistics)


def cases() -> list[Case]:
    padding = (torch.arange(16) < torch.tensor([[16], [9]]))[:, None, None]
    return [
        Case(
            "attention with a padding mask",
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
            [(torch.randn(2, 4, 16, 32), padding)],
            frontend="torch.compile",
        )
    ]
