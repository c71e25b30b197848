"""What a compiled module runs in engines, and what in PyTorch."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.marks import CARRIES_A_SIZE, MOVES_A_RESULT, REPLAYS_A_WRITE
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.pytorch import OpOverload

_OURS = {REPLAYS_A_WRITE, MOVES_A_RESULT, CARRIES_A_SIZE}
_BOOKKEEPING = re.compile(r"aten\.(_assert|sym_)")


@dataclass(frozen=True)
class Outline:
    engine_modules: list[Any]
    engines: int  # a saved or traced program has nodes in place of modules
    pytorch_nodes: list[Node]


def outline(roots: Iterable[torch.nn.Module]) -> Outline:
    modules = {module: name for root in roots for name, module in root.named_modules()}
    engines = [m for m, name in modules.items() if stock.is_engine(name) or stock.holds_engine(m)]
    inside = {part for engine in engines for part in engine.modules()}
    graphs = [m.graph for m in modules if isinstance(m, GraphModule) and m not in inside]
    nodes = [node for graph in graphs for node in graph.nodes]
    count = len(engines) + sum(map(stock.runs_engine, nodes))
    scripts = [m for m in modules if isinstance(m, torch.jit.ScriptModule)]
    count = max([count, *map(stock.engines_in_script, scripts)])
    return Outline(engines, count, list(filter(_computes, nodes)))


def operator_name(node: Node) -> str:
    if isinstance(node.target, (str, OpOverload)):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def _computes(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or node.meta.keys() & _OURS:
        return False
    on_sizes = isinstance(value_of(node), (torch.SymInt, torch.SymBool, torch.SymFloat, int))
    name = operator_name(node)
    return not (
        on_sizes or name == "getitem" or _BOOKKEEPING.match(name) or stock.runs_engine(node)
    )


def engine_calls(module: GraphModule) -> list[tuple[Node, Any]]:
    """Each call of an engine in a partitioned module, with the submodule that it calls."""
    calls = ((node, str(node.target)) for node in module.graph.find_nodes(op="call_module"))
    return [(node, module.get_submodule(name)) for node, name in calls if stock.is_engine(name)]


def dynamic_engines(compiled: object) -> list[torch.nn.Module]:
    """The engines of a partitioned module whose inputs can have more than one size."""
    if not isinstance(compiled, GraphModule):
        return []
    return [
        engine
        for node, engine in engine_calls(compiled)
        if any(is_dynamic(getattr(value, "shape", value)) for value in value_of(node.args))
    ]


def lowered_nodes(case: Case, compile: Compile) -> list[Node]:
    """Compiles a case, for a look at its graph. A timing would depend on the machine."""
    nodes: list[Node] = []

    def watch(inner: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        nodes.extend(gm.graph.nodes)
        return inner(gm, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("compile_module"), watch)
        compile(case)
    return nodes
