"""A model that takes several paths over its ranges is saved as one program for each.

Control flow in an exported program cannot hand an engine to a branch. So the file is the first
part's program, with the others' files inside it. Each program asserts that it has a call's sizes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from trt_patches.fx.expressions import Served
from trt_patches.fx.marks import RECORD
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.upstream.pytorch import computed, hint_of, inputs_in_order

aten = torch.ops.aten
_ASSERT = aten._assert_scalar.default
_REFUSAL = "this program was compiled only for "
_REMEMBERED = 1024  # combinations of sizes


def assert_sizes(graph: Graph, inputs: Sequence[Node], served: Served) -> None:
    """The new nodes record plain numbers, since the program's symbols would decide some of them."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    before, tracer = set(graph.nodes), GraphAppendingTracer(graph)
    with graph.inserting_before(first):
        sizes = {}
        for (place, axis), symbol in served.symbols.items():
            node = graph.call_function(aten.sym_size.int, (inputs[place], axis))
            size = value_of(inputs[place]).shape[axis]
            node.meta["val"] = hint_of(size) if is_dynamic(size) else int(size)
            sizes[symbol] = Proxy(node, tracer)
        holds = functools.reduce(operator.and_, (computed(c, sizes) for c in served.conditions))
        for node in graph.nodes:
            if node not in before and "val" not in node.meta:
                node.meta["val"] = node.target(*value_of(node.args))
        message = f"{_REFUSAL}{served.description}"
        graph.call_function(_ASSERT, (holds.node, message)).meta["val"] = None


class _Test:
    """Runs just the assertion of a loaded part."""

    def __init__(self, module: GraphModule) -> None:
        asserts = module.graph.find_nodes(op="call_function", target=_ASSERT)
        found = next(node for node in asserts if str(node.args[1]).startswith(_REFUSAL))
        self._holds, self.description = found.args[0], found.args[1].removeprefix(_REFUSAL)
        self._inputs = module.graph.find_nodes(op="placeholder")

    def __call__(self, shapes: Sequence[Any]) -> bool:
        @functools.cache
        def value(node: Any) -> Any:
            if node.target is aten.sym_size.int:
                return shapes[self._inputs.index(node.args[0])][node.args[1]]
            return node.target(*map_arg(node.args, value))

        return bool(value(self._holds))


class LoadedParts(torch.nn.Module):
    """Calls the first part that has a call's sizes."""

    def __init__(self, modules: Sequence[GraphModule]) -> None:
        super().__init__()
        self.parts, self._tests = torch.nn.ModuleList(modules), [*map(_Test, modules)]
        self._number_for = functools.lru_cache(_REMEMBERED)(self._number_anew)
        listed = [{"sizes": test.description, "runs_in": "engines"} for test in self._tests]
        self.meta = {RECORD: {"parts": listed}}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves = inputs_in_order(cast(GraphModule, self.parts[0]), args, kwargs)
        number = self._number_for(*(getattr(leaf, "shape", None) for leaf in leaves))
        return self.parts[number](*args, **kwargs)

    def _number_anew(self, *shapes: Any) -> int:
        try:
            return next(number for number, test in enumerate(self._tests) if test(shapes))
        except (TypeError, IndexError, ZeroDivisionError):  # the first part says what is wrong
            return 0
        except StopIteration:
            given = [list(shape) for shape in shapes if shape is not None]
            served = "; and for ".join(test.description for test in self._tests)
            raise ValueError(f"the inputs have shapes {given}, but {_REFUSAL}{served}") from None
