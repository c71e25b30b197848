"""Watches an export that the user makes, since its program no longer shows what was assigned.

The export itself is never refused, for it may be meant for another backend.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_patches.fx.marks import LOSES_STATE
from trt_patches.patching import compilation
from trt_patches.upstream.pytorch import is_fake, is_intercepted, tree_leaves

from . import state
from .assignments import Assignments
from .exporter import distinct


def export(
    inner: Callable[..., Any],
    mod: Any,
    args: Any,
    kwargs: Any = None,
    dynamic_shapes: Any = None,
    **options: Any,
) -> Any:
    if compilation.held(Assignments) or isinstance(mod, torch.fx.GraphModule) or is_intercepted():
        return inner(mod, args, kwargs, dynamic_shapes, **options)
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if len({*map(id, given)}) < len(given):
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it goes by identity
            dynamic_shapes = dynamic_shapes.dynamic_shapes(mod, args, kwargs)
        args, kwargs = distinct((args, kwargs))
    found, is_strict = Assignments(mod), options.get("strict", True)
    with compilation.holding(found), contextlib.nullcontext() if is_strict else found.watched(mod):
        program = inner(mod, args, kwargs, dynamic_shapes, **options)
    if any(x.is_meta or is_fake(x) for x in (*given, *mod.parameters())):
        return program
    if reason := state.why_it_is_wrong(found, program, [(args, kwargs or {})], is_strict):
        meta = program.graph_module.meta  # of which only "custom" is saved
        meta["custom"] = {**meta.get("custom", {}), LOSES_STATE: reason}
    return program


def refuse_lost_state(program: Any) -> None:
    if isinstance(program, ExportedProgram):
        state.refuse(program.graph_module.meta.get("custom", {}).get(LOSES_STATE))
