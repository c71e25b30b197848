"""Finds the graphs of a compiled model, and reads off them what happened to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.fx.marks import RECORD
from trt_patches.patching.edits import Edits
from trt_patches.pipeline.outline import dynamic_engines, operator_name, outline
from trt_patches.upstream import compiled as stock


@dataclass(frozen=True)
class Placement:
    engines: int
    pytorch_ops: tuple[str, ...]
    half: torch.dtype | None  # the coarsest that autocast uses
    changed_by: tuple[str, ...] | None
    pytorch_nodes: tuple[tuple[str, str], ...]
    dynamic_engines: tuple[Any, ...]


def placement(compiled: Any, call: Callable[[], Any]) -> Placement:
    """torch.compile hides its graphs, so those are seen as they run, during `call()`."""
    roots: list[Any] = [] if isinstance(compiled, GraphModule) else _graphs_run_by(call)
    roots += [compiled] if isinstance(compiled, torch.nn.Module) else []
    found = outline(roots)
    halves = filter(None, map(stock.half_type, found.engine_modules))
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    records = [meta[RECORD] for m in modules if RECORD in (meta := vars(m).get("meta") or {})]
    records = [record for record in records if "changed_by" in record]
    return Placement(
        found.engines,
        tuple(sorted(set(map(operator_name, found.pytorch_nodes)))),
        max(halves, key=lambda half: torch.finfo(half).eps, default=None),
        tuple(sorted({name for r in records for name in r["changed_by"]})) if records else None,
        tuple(entry for record in records for entry in record["pytorch_nodes"]),
        tuple(engine for module in modules for engine in dynamic_engines(module)),
    )


def _graphs_run_by(call: Callable[[], Any]) -> list[GraphModule]:
    seen: list[GraphModule] = []

    def record(inner: Any, wrapper: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        seen.append(module)
        return inner(wrapper, module, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("graph_call"), record)
        call()
    return seen
