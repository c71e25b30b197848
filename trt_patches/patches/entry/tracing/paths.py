"""Whether a model computes the same where its questions about sizes get the other answer.

Graphs are compared, and not results, since two paths can agree on any one sample.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import arguments, packet_of, value_of
from trt_patches.upstream.pytorch import expression_of

from .guards import Trace

Known = Mapping[Any, sympy.Integer]  # the symbols that have one value wherever those answers hold
_SYMBOLIC = torch.SymInt, torch.SymBool, torch.SymFloat
_SAME_IF_WHOLE = packets("expand slice view reshape alias")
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
    ours, theirs = trace.program, other.program
    constants = zip(ours.constants.values(), theirs.constants.values(), strict=False)
    return (
        all(fact.xreplace(known) == sympy.true for fact in new)
        and ours.call_spec.out_spec == theirs.call_spec.out_spec
        and _steps(ours.graph_module, known) == _steps(theirs.graph_module, known)
        and all(a is b or torch.equal(a, b) for a, b in constants)
    )


def _steps(gm: GraphModule, known: Known) -> list[Any]:
    """The graph without its names, and without the steps that do nothing at those sizes."""
    steps: list[Any] = []
    names: dict[Node, Any] = {}
    for node in gm.graph.nodes:
        reads_data = packet_of(node) in _READS
        if isinstance(value := value_of(node), _SYMBOLIC) and not reads_data:
            names[node] = _size(value, known)
        elif packet_of(node) in _SAME_IF_WHOLE and _shape(node, known) == _shape(
            node.args[0], known
        ):
            names[node] = names[node.args[0]]
        elif packet_of(node) not in _CHECKS:
            names[node] = f"%{len(steps)}"
            part = getattr(gm, node.target) if node.op == "get_attr" else None
            target = _steps(part, known) if isinstance(part, GraphModule) else node.target
            steps.append((target, repr(map_arg(_operands(node, known), names.get))))
    return steps


def _operands(node: Node, known: Known) -> Any:
    if node.target is not _ATTEND:
        return node.args, node.kwargs
    given = arguments(node)
    has_one_key = _shape(given["key"], known)[-2] == 1  # which a causal mask does not hide
    return given | {"is_causal": given["is_causal"] and not has_one_key}


def _shape(node: Any, known: Known) -> list[Any]:
    return [_size(size, known) for size in value_of(node).shape]


def _size(size: Any, known: Known) -> Any:
    return expression_of(size).xreplace(known) if isinstance(size, _SYMBOLIC) else size
