"""Whether a model computes the same where its questions about sizes get the other answer.

Graphs are compared, and not results, since two paths can agree on any one sample.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import arguments, nodes_of, packet_of, tensors_of, value_of
from trt_patches.upstream.pytorch import expression_of, schema_of

from .guards import Trace
from .part import Part

Known = Mapping[Any, sympy.Integer]  # the symbols that have one value wherever those answers hold
Reduced = Callable[[Any], Any]  # the same for expressions that are equal at the sizes in question
_SYMBOLIC = torch.SymInt, torch.SymBool, torch.SymFloat
_SAME_IF_WHOLE = packets("expand slice view reshape alias contiguous")
_PADS = packets("pad constant_pad_nd")
_COPIES = _PADS | packets("contiguous")
_CHECKS = packets("_assert_scalar _assert_tensor_metadata sym_constrain_range_for_size")
_READS = packets("item _local_scalar_dense")
_ATTEND = torch.ops.aten.scaled_dot_product_attention.default


def takes_the_same_path(trace: Trace, choices: Collection[Any], known: Known) -> bool:
    """With those choices reversed, it must record the same steps and ask nothing new."""
    try:
        other = trace.with_reversed(choices)
    except Exception:  # The other path cannot be traced at these sizes, so it is another.
        return False
    new = {*other.choices, *other.guards} - {*trace.choices, *trace.guards}
    asks_nothing_new = all(fact.xreplace(known) == sympy.true for fact in new)
    return asks_nothing_new and are_alike(trace, other, lambda n: n.xreplace(known))


def are_alike(first: Trace | Part, second: Trace | Part, reduced: Reduced) -> bool:
    ours, theirs = first.program, second.program
    constants = zip(ours.constants.values(), theirs.constants.values(), strict=False)
    return (
        ours.call_spec.out_spec == theirs.call_spec.out_spec
        and first.objects.untraced == second.objects.untraced
        and _steps(ours.graph_module, reduced) == _steps(theirs.graph_module, reduced)
        and all(a is b or torch.equal(a, b) for a, b in constants)
    )


def _steps(gm: GraphModule, reduced: Reduced, writes: bool = False) -> list[Any]:
    """The graph without its names, and without the steps that do nothing at those sizes.

    A copy does something if the graph, or one around it, writes to any tensor.
    """
    steps: list[Any] = []
    names: dict[Node, Any] = {}
    writes |= any(getattr(schema_of(node.target), "is_mutable", False) for node in nodes_of(gm))
    for node in gm.graph.nodes:
        reads_data = packet_of(node) in _READS
        if isinstance(value := value_of(node), _SYMBOLIC) and not reads_data:
            names[node] = _size(value, reduced)
        elif _does_nothing(node, reduced) and not (writes and packet_of(node) in _COPIES):
            names[node] = names[node.args[0]]
        elif packet_of(node) not in _CHECKS:
            names[node] = f"%{len(steps)}"
            part = getattr(gm, node.target) if node.op == "get_attr" else None
            target = _steps(part, reduced, writes) if isinstance(part, GraphModule) else node.target
            operands = repr(map_arg(_operands(node, reduced), names.get))
            steps.append((target, operands, _shapes(node, reduced)))
    return steps


def _does_nothing(node: Node, reduced: Reduced) -> bool:
    if packet_of(node) in _PADS:
        return all(_size(amount, reduced) == 0 for amount in value_of(node.args[1]))
    if packet_of(node) is torch.ops.aten.slice and len(node.all_input_nodes) > 1:
        # Its recorded shape rests on the signs of its bounds, but `x[:-n]` is empty where n is 0.
        x, axis, start, end, step = value_of([*arguments(node).values()])
        ends = None, sys.maxsize, _size(x.shape[axis], reduced)
        start, end, step = (_size(bound, reduced) for bound in (start, end, step))
        return start in (None, 0) and end in ends and step == 1
    is_a_view = packet_of(node) in _SAME_IF_WHOLE
    return is_a_view and _shapes(node, reduced) == _shapes(node.args[0], reduced)


def _operands(node: Node, reduced: Reduced) -> Any:
    if node.target is not _ATTEND:
        return node.args, node.kwargs
    given = arguments(node)
    has_one_key = _shapes(given["key"], reduced)[0][-2] == 1  # which a causal mask does not hide
    return given | {"is_causal": given["is_causal"] and not has_one_key}


def _shapes(node: Any, reduced: Reduced) -> list[list[Any]]:
    return [[_size(size, reduced) for size in tensor.shape] for tensor in tensors_of(node)]


def _size(size: Any, reduced: Reduced) -> Any:
    return reduced(expression_of(size)) if isinstance(size, _SYMBOLIC) else size
