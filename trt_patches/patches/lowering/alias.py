"""Drops aten.alias after tracing instead of during it.

The upstream decomposition returns its argument. That is no view, and PyTorch refuses it when it
takes the view again after a write.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches.fx.nodes import nodes_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, change_decompositions, rewrite, route

PATCH = Patch(
    fault="Returning a view of a whole tensor, such as `y[:, :]`, fails in tracing if the "
    "model wrote to that tensor.",
    fix="Drops the view after tracing instead of during it.",
    last="2.14",
    symptoms=("View operation returned a tensor that is the same as the input base tensor",),
)

_ALIAS = torch.ops.aten.alias.default


def _drop_aliases(gm: GraphModule) -> bool:
    aliases = [node for node in nodes_of(gm) if node.target is _ALIAS]
    for node in aliases:
        node.replace_all_uses_with(node.all_input_nodes[0])
    return bool(aliases)


def _only_in_lowering(stock: Any) -> Any:
    """Some passes trace again. Nothing would drop their aliases, and they see no writes."""
    return stock if compilation.current().lowering else None


def install(edits: Edits) -> None:
    change_decompositions(edits, {_ALIAS: _only_in_lowering})
    rewrite(edits, route.NORMALIZE, Pass(_drop_aliases, Purpose.SPEED))


def _view_after_write(x: torch.Tensor) -> torch.Tensor:
    y = x * 2
    y[0] += 1
    return y[:, :]


def cases() -> list[Case]:
    return [Case("y[:, :] after a write", _view_after_write, rows()[:1])]
