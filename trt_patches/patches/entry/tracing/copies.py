"""The sizes at which `contiguous` or `reshape` gives a view, although it copies at the usual ones.

Lowering makes that choice once for all sizes. It matters only if a write then reaches another
tensor, so the program is run both ways.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.fx.aliases import is_strided, is_view_or_copy, written_bases
from trt_patches.fx.nodes import is_dynamic, nodes_of, value_of
from trt_patches.upstream.pytorch import expression_of, share_storage, tree_leaves, tree_map_only

from .agreement import REFUSALS, are_close, effects
from .exporter import Axis, resized
from .regions import Box

Values = Mapping[Any, int]  # by symbol
_MOST_SYMBOLS = 3  # that are put at the ends of their ranges together
_SCALES = 1, 16, -16  # of the examples, since a write such as `relu_` changes only some values


def guards_of_copies(program: ExportedProgram, axes: Mapping[Axis, Any], box: Box) -> list[Any]:
    if not (axes and program.example_inputs):
        return []
    graphs = [gm for gm in program.graph_module.modules() if isinstance(gm, GraphModule)]
    if not any(written_bases(gm).after_a_reshape for gm in graphs):
        return []
    inputs = tree_leaves(program.example_inputs)
    free = {at: size for at, size in axes.items() if size.is_Symbol}
    usual = {size: inputs[place].shape[axis] for (place, axis), size in free.items()}
    nodes = nodes_of(program.graph_module)
    copies = [node for node in nodes if is_view_or_copy(node) and _is_a_view(node, usual) is False]
    guards, tried = [], [set[Node]()]
    for ends in _ends({size: box[at] for at, size in free.items()}):
        values = usual | ends
        if (views := {node for node in copies if _is_a_view(node, values)}) in tried:
            continue
        tried.append(views)
        examples = resized(program.example_inputs, {at: _at(n, values) for at, n in axes.items()})
        if not _makes_no_difference(program, views, examples):
            guards.append(sympy.Or(*(sympy.Ne(*pair) for pair in _causes(views, ends, values))))
    return guards


def _ends(spans: Mapping[Any, tuple[int, int]]) -> Iterator[dict[Any, int]]:
    """An axis of 1 has no stride that counts, and a slice that takes all has no gaps."""
    for count in range(1, _MOST_SYMBOLS + 1):
        for symbols in itertools.combinations(spans, count):
            yield {symbol: max(spans[symbol][0], 1) for symbol in symbols}
    yield from ({symbol: high} for symbol, (_, high) in spans.items())


def _causes(nodes: set[Node], ends: Values, values: Values) -> Any:
    """Each is a size and its value. A pooled length, for one, is 1 for more than one length."""
    sizes = {
        expression_of(n) for node in nodes for n in value_of(node.args[0]).shape if is_dynamic(n)
    }
    ones = [(size, 1) for size in sizes if _at(size, values) == 1]
    return ones or ends.items()


def _at(size: Any, values: Values) -> int:
    expression = sympy.sympify(expression_of(size) if isinstance(size, torch.SymInt) else size)
    return int(expression.xreplace({symbol: sympy.Integer(n) for symbol, n in values.items()}))


def _is_a_view(node: Node, values: Values) -> bool | None:
    """None if that depends on the data, or if the model refuses those sizes."""

    def operand(source: Node) -> Any:
        if not is_strided(x := value_of(source)):
            return _at(x, values)
        layout = ([_at(n, values) for n in sizes] for sizes in (x.shape, x.stride()))
        return torch.empty_strided(*layout, dtype=x.dtype, device="meta")

    try:
        call: Any = node.target, *map_arg((node.args, node.kwargs), operand)
        function, args, kwargs = call
        return share_storage(function(*args, **kwargs), args[0])
    except (TypeError, *REFUSALS):
        return None


def _makes_no_difference(program: ExportedProgram, views: set[Node], examples: Any) -> bool:
    module = program.module(check_guards=False)
    calls = [tree_map_only(torch.Tensor, functools.partial(_scaled, n), examples) for n in _SCALES]
    try:
        wanted = [effects(module, call) for call in calls]
        _copy_results(module, {node.name for node in views})
        return all(map(are_close, (effects(module, call) for call in calls), wanted))
    except REFUSALS:  # then no answer is the right one
        return True


def _scaled(factor: int, x: torch.Tensor) -> torch.Tensor:
    return x.detach() * factor if x.is_floating_point() else x


def _copy_results(gm: GraphModule, names: set[str]) -> None:
    for name, block in [*gm.named_children()]:
        if isinstance(block, GraphModule):
            setattr(gm, name, block := copy.deepcopy(block))  # since the program has it too
            _copy_results(block, names)
    for node in [node for node in gm.graph.nodes if node.name in names and is_view_or_copy(node)]:
        with gm.graph.inserting_after(node):
            node.replace_all_uses_with(clone := gm.graph.call_function(torch.clone))
        clone.args = (node,)
    gm.recompile()
