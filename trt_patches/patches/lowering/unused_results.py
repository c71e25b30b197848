"""Mends the lists of users that export leaves incomplete when it inlines a `no_grad` block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from trt_patches.patching import compilation
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around

PATCH = Patch(
    fault="Under `no_grad`, a `forward` that is itself marked `no_grad` crashes the compile if it "
    "computes something from its result and drops it, as probabilities from logits.",
    fix="Restores what export has lost of the graph.",
    symptoms=("'_update_args_kwargs' of 'torch._C._NodeBase' objects> returned a result with",),
)


def _before_lowering(inner: Callable[..., Any], program: Any, *args: Any, **kwargs: Any) -> Any:
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            for source in node.all_input_nodes:
                compilation.note(__name__, node not in source.users)
                source.users.setdefault(node)
    return inner(program, *args, **kwargs)


def install(edits: Edits) -> None:
    around(edits, "pre_lowering", _before_lowering)


class _Logits(torch.nn.Module):
    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        logits = (x + 1).half()
        logits.softmax(-1)
        return logits


def cases() -> list[Case]:
    return [Case("probabilities that are dropped", _Logits(), rows()[:1])]
