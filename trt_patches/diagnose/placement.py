"""What a compiled model runs in engines, and what in PyTorch."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.marks import REPLAYS_A_WRITE
from trt_patches.fx.nodes import value_of
from trt_patches.patching.edits import Edits
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.pytorch import OpOverload

_BOOKKEEPING = re.compile(r"aten\.(_assert|sym_)")


@dataclass(frozen=True)
class Placement:
    engines: int
    pytorch_ops: tuple[str, ...]
    autocast_epsilon: float  # 0 without autocast


def placement(compiled: Any, call: Callable[[], Any]) -> Placement:
    """torch.compile hides its graphs, so those are seen as they run, during `call()`."""
    roots = [compiled] if isinstance(compiled, GraphModule) else _graphs_run_by(call)
    modules = {module: name for root in roots for name, module in root.named_modules()}
    engines = [module for module, name in modules.items() if stock.is_engine(name)]
    inside = {part for engine in engines for part in engine.modules()}
    graphs = [m.graph for m in modules if isinstance(m, GraphModule) and m not in inside]
    nodes = [node for graph in graphs for node in graph.nodes]
    names = {_name(node) for node in nodes if _computes(node)}
    count = len(engines) + sum(map(stock.runs_engine, nodes))
    halves = [torch.finfo(half).eps for half in map(stock.half_type, engines) if half]
    return Placement(count, tuple(sorted(names)), max(halves, default=0))


def _graphs_run_by(call: Callable[[], Any]) -> list[GraphModule]:
    seen: list[GraphModule] = []

    def record(inner: Any, wrapper: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        seen.append(module)
        return inner(wrapper, module, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("graph_call"), record)
        call()
    return seen


def _computes(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or node.meta.get(REPLAYS_A_WRITE):
        return False
    on_sizes = isinstance(value_of(node), (torch.SymInt, torch.SymBool, torch.SymFloat, int))
    bookkeeping = _name(node) == "getitem" or _BOOKKEEPING.match(_name(node))
    return not (on_sizes or bookkeeping or stock.runs_engine(node))


def _name(node: Node) -> str:
    if isinstance(node.target, (str, OpOverload)):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))
