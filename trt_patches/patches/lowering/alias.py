"""Drops aten.alias after tracing instead of during it.

The stock decomposition returns its argument. That is no view, and PyTorch refuses it when it takes
the view again after a write.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.patching import journal
from trt_patches.patching.case import Case, rows
from trt_patches.patching.context import bound_to
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.registry import change_decompositions

PATCH = Patch(
    fault="Returning a view of a whole tensor, such as `y[:, :]`, fails in tracing if the "
    "model wrote to that tensor.",
    fix="Drops the view after tracing instead of during it.",
    last="2.14",
    symptoms=("View operation returned a tensor that is the same as the input base tensor",),
)

_ALIAS = torch.ops.aten.alias.default
# Some passes trace again. Nothing would drop what they keep, and their graphs have no writes.
_lowering: ContextVar[bool] = ContextVar("lowering", default=False)


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    for part in gm.modules():
        if isinstance(part, GraphModule):
            _drop_aliases(part)
    with bound_to(_lowering, True):
        return inner(gm, *args, **kwargs)


def _drop_aliases(gm: GraphModule) -> None:
    aliases = gm.graph.find_nodes(op="call_function", target=_ALIAS)
    for node in aliases:
        node.replace_all_uses_with(node.args[0])
        gm.graph.erase_node(node)
    if aliases:
        journal.note(__name__)
        gm.recompile()


def install(edits: Edits) -> None:
    change_decompositions(edits, {_ALIAS: lambda stock: stock if _lowering.get() else None})
    edits.intercept(upstream.hook("post_lowering"), _lower)


def _view_after_write(x: torch.Tensor) -> torch.Tensor:
    y = x * 2
    y[0] += 1
    return y[:, :]


def cases() -> list[Case]:
    return [Case("y[:, :] after a write", _view_after_write, rows()[:1])]
