"""aten.sort, whose stock validator takes it for granted that an axis is named"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.nodes import tensors_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Sorting along the default axis, or sorting a scalar, crashes.",
    fix="Names the last axis, and leaves a scalar to PyTorch.",
    last="2.13",
)


def _validate(inner: Callable[..., bool], node: Node, settings: Any = None) -> bool:
    if any(tensor.dim() == 0 for tensor in tensors_of(node.args[0])):
        journal.note(__name__)
        return False
    if len(node.args) == 1:
        journal.note(__name__)
        node.args = (*node.args, -1)
    return inner(node, settings)


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("sort_validator"), _validate)


def cases() -> list[Case]:
    return [Case("sort along the default axis", lambda x: x.sort().values, rows()[:1])]
