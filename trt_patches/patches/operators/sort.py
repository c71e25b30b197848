"""aten.sort, for which stock takes two axes for granted, and that one of them is named"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.nodes import tensors_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.registry import decompose_first

PATCH = Patch(
    fault="Sorting a vector crashes. Through 2.13, so does sorting a scalar or along the default "
    "axis.",
    fix="Sorts a vector as a row, names the last axis, and leaves a scalar to PyTorch.",
    last="2.14",
)


def _validate(inner: Callable[..., bool], node: Node, settings: Any = None) -> bool:
    if any(tensor.dim() == 0 for tensor in tensors_of(node.args[0])):
        journal.note(__name__)
        return False
    if len(node.args) == 1:
        journal.note(__name__)
        node.args = (*node.args, -1)
    return inner(node, settings)


def _as_a_row(x: torch.Tensor, dim: int = -1, descending: bool = False) -> Any:
    if x.dim() != 1:
        return NotImplemented
    return tuple(part[0] for part in torch.ops.aten.sort.default(x[None], 1, descending))


def install(edits: Edits) -> None:
    decompose_first(edits, {torch.ops.aten.sort.default: _as_a_row})
    if not upstream.at_least("2.14"):
        edits.intercept(upstream.hook("sort_validator"), _validate)


def cases() -> list[Case]:
    return [
        Case("sort along the default axis", lambda x: x.sort().values, rows()[:1]),
        Case("sort of a vector", lambda x: x.sort(0).values, [(torch.randn(5),)]),
    ]
