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


def export(
    inner: Callable[..., Any], mod: Any, args: Any, kwargs: Any = None, *more: Any, **options: Any
) -> Any:
    if compilation.held(Assignments) or isinstance(mod, torch.fx.GraphModule) or is_intercepted():
        return inner(mod, args, kwargs, *more, **options)
    found, is_strict = Assignments(mod), options.get("strict", True)
    with compilation.holding(found), contextlib.nullcontext() if is_strict else found.watched(mod):
        program = inner(mod, args, kwargs, *more, **options)
    tensors = (*tree_leaves((args, kwargs)), *mod.parameters())
    if any(isinstance(x, torch.Tensor) and (x.is_meta or is_fake(x)) for x in tensors):
        return program
    if reason := state.why_it_is_wrong(found, program, [(args, kwargs or {})], is_strict):
        meta = program.graph_module.meta  # of which only "custom" is saved
        meta["custom"] = {**meta.get("custom", {}), LOSES_STATE: reason}
    return program


def refuse_lost_state(program: Any) -> None:
    if isinstance(program, ExportedProgram):
        state.refuse(program.graph_module.meta.get("custom", {}).get(LOSES_STATE))
