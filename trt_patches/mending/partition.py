"""The subgraph of one engine, which can be cut into parts for trial builds or partitioned again."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from trt_patches import upstream
from trt_patches.fx.nodes import operators, tensors_of, value_of
from trt_patches.upstream import interpreter
from trt_patches.upstream.compiled import why_it_cannot_run
from trt_patches.upstream.pytorch import limit_symbol, tree_leaves


@dataclass(frozen=True)
class Partition:
    """The arguments of `convert_module`.

    A build deletes folded weights, so each build gets a copy.
    """

    module: GraphModule
    specs: Sequence[Any]  # an `Input` for each placeholder
    settings: Any
    cache: Any = None

    @property
    def operators(self) -> list[Node]:
        graph = self.module.graph
        return operators(graph) or [node for node in graph.nodes if node.op == "call_function"]

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(spec.shape, dict) for spec in self.specs)

    def copy(self) -> Partition:
        graph = self.module.graph
        inputs = graph.find_nodes(op="placeholder")
        module = self._module_of(inputs, set(graph.nodes), graph.output_node().args[0])
        return replace(self, module=module)

    def part(self, calls: Iterable[Node]) -> tuple[Partition, list[Node]]:
        """Some operators on their own, and the nodes whose values they take as inputs.

        The part returns every tensor that the rest would read, so that an error stays visible.
        """
        chosen = _completed(calls)
        nodes = list(self.module.graph.nodes)
        inputs = [n for n in nodes if n not in chosen and not chosen.isdisjoint(n.users)]
        live = tuple(
            node
            for node in nodes
            if node in chosen
            and node.op == "call_function"
            and isinstance(value_of(node), torch.Tensor)
            and not chosen.issuperset(node.users)
        )
        module = self._module_of(inputs, chosen, live)
        given = dict(zip(self.module.graph.find_nodes(op="placeholder"), self.specs, strict=True))
        made: Sequence[Any] = inputs
        if not given.keys() >= set(inputs):
            self._keep_ranges()
            made = upstream.hook("engine_inputs")(module)
        specs = [given.get(node, spec) for node, spec in zip(inputs, made, strict=True)]
        return Partition(module, specs, self.settings), inputs

    def build(self, convert: Callable[..., Any] | None = None) -> Any:
        """The engine module of a trial, which is loaded at once and stays out of the cache."""
        convert = convert or upstream.hook("convert_module")
        settings = copy.copy(self.settings)
        settings.lazy_engine_init &= why_it_cannot_run(settings) is not None
        return convert(self.copy().module, self.specs, settings=settings, name="trial")

    def split(self) -> GraphModule:
        """Compiles it as a model of its own, so that nodes marked since then run in PyTorch."""
        self._keep_ranges()
        module = self.copy().module
        output = module.graph.output_node()
        output.args = (tuple(tree_leaves(output.args)),)  # a partition returns one result bare
        module.recompile()
        settings = copy.copy(self.settings)
        settings.min_block_size = 1
        compile_module = upstream.hook("compile_module")
        parts: GraphModule = compile_module(module, self.specs, {}, settings, self.cache)
        return parts

    def _keep_ranges(self) -> None:
        """A size with no upper bound ends where this engine's profile does."""
        for size, (_, _, most) in interpreter.profile_of(self.module, self.specs):
            limit_symbol(size, most)

    def _module_of(self, inputs: Sequence[Node], chosen: set[Node], outputs: Any) -> GraphModule:
        graph, copies = Graph(), dict[Node, Node]()
        for node in inputs:
            is_input = node.op == "placeholder"
            copies[node] = graph.node_copy(node) if is_input else graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in self.module.graph.nodes:
            if node in chosen and node.op not in ("placeholder", "output"):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(map_arg(outputs, copies.__getitem__))
        return GraphModule(self.module, graph)


def _completed(calls: Iterable[Node]) -> set[Node]:
    """Adds the nodes that these need: result elements, weights and size arithmetic."""
    chosen = set(calls)
    chosen |= {user for node in chosen for user in node.users if user.target is operator.getitem}
    pending = list(chosen)
    while pending:
        for source in pending.pop().all_input_nodes:
            is_size = source.op == "call_function" and not tensors_of(source)
            if source not in chosen and (is_size or source.op == "get_attr"):
                chosen.add(source)
                pending.append(source)
    return chosen
