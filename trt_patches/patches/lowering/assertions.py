"""Keeps the assertions that a model makes about the values of its tensors.

Those that export and decompositions add are still dropped, so they cost a model nothing.
"""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.errors import one_line, warn
from trt_patches.fx.emit import emit, keep_check
from trt_patches.fx.nodes import arguments, downstream, packet_of, source_of, tensors_of, value_of
from trt_patches.fx.tracing import Traced
from trt_patches.patching.case import Case, refuses_zeros
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, around, rewrite, route
from trt_patches.upstream.side_effects import CHECK

PATCH = Patch(
    fault="An exported model loses its `torch._assert_async`, and its `torch._check` of a value "
    "from a tensor, so it answers where eager raises.",
    fix="Has PyTorch make those checks after the engines have run.",
)

aten = torch.ops.aten
_ASSERT = aten._assert_async.msg
_WAITING, _ASYNCHRONOUS = "a check of the model has failed", "an assertion of the model has failed"
_READS = aten.item.default, aten._local_scalar_dense.default
# The functions of numbers that do not take tensors, by name.
_FOR_TENSORS: dict[str, Any] = {
    "cast_symbool_to_symint_guardless": Tensor.long,
    "sym_float": Tensor.double,
    "sym_ite": torch.where,
    "sym_max": lambda a, b: torch.where(a < b, b, a),
    "sym_min": lambda a, b: torch.where(b < a, b, a),
    "sym_not": Tensor.logical_not,
}


def _is_used(number: Node) -> bool:
    """Export makes its own assertions about a number from which anything is computed."""
    return any(user.op == "output" or tensors_of(user) or _is_used(user) for user in number.users)


def _is_only_checked(node: Node) -> bool:
    """In a trace, transformers makes its checks only as hints for the compiler."""
    _, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    is_a_hint = str(kind).startswith("transformers.")
    return node.target in _READS and bool(node.users) and not (is_a_hint or _is_used(node))


def _say(check: Node, kind: str, said: Any = None) -> None:
    place, code = source_of(check)
    message = kind + (f" at {place}: {said or code}" if place else f": {said}" if said else "")
    check.target, check.args, check.kwargs = _ASSERT, (check.all_input_nodes[0], message), {}


def _on_the_host(reader: Node) -> Node:
    """Its operand, as a tensor that computes as a number in Python does."""
    [x] = reader.all_input_nodes
    kind = value_of(x).dtype
    dtype = kind if kind == torch.bool else torch.float64 if kind.is_floating_point else torch.int64
    with reader.graph.inserting_before(reader):
        return emit(x, aten._to_copy.default, x, dtype=dtype, device=torch.device("cpu"))


def _assert_a_tensor(checks: Sequence[Node], numbers: Sequence[Node]) -> None:
    """The last of the checks takes over from all, since tensors outlast tracing and saving."""
    operands: dict[Node, Node] = {}

    def gather(node: Node) -> None:
        if node in numbers and node.target not in _READS:
            map_arg(node.args, gather)
        elif node not in operands:
            operands[node] = _on_the_host(node) if node in numbers else node

    def holds(*values: Any) -> Any:
        known = dict(zip(operands, values, strict=True))

        def value(node: Any) -> Any:
            if node not in known:
                function = _FOR_TENSORS.get(node.target.__name__, node.target)
                known[node] = function(*map_arg(node.args, value))
            return known[node]

        return functools.reduce(operator.and_, map(value, conditions))

    last, conditions = checks[-1], [check.all_input_nodes[0] for check in checks]
    map_arg(conditions, gather)
    traced = Traced(holds, [*operands.values()], next(filter(tensors_of, operands.values())), {})
    traced.splice(conditions[-1], [last])
    last.all_input_nodes[0].meta["val"] = traced.value
    _say(last, _WAITING)


def _name_own_checks(graph: Graph) -> bool:
    """Makes each an `_assert_async`, with a message by which it is known after decomposition."""
    calls = [node for node in graph.nodes if packet_of(node) is aten._assert_async]
    calls = [n for n in calls if "_assert_async" in str(n.meta.get("torch_fn")) and not _kind(n)]
    for node in calls:
        # A strict export makes an `assert` asynchronous, and on a GPU its failure would break CUDA.
        if waits := (source_of(node)[1] or "").startswith("assert"):
            node.replace_input_with(node.all_input_nodes[0], _on_the_host(node))
        _say(node, _WAITING if waits else _ASYNCHRONOUS, arguments(node).get("assert_msg"))
    numbers, lines = downstream(graph.nodes, _is_only_checked), defaultdict(list)
    for node in (node for node in numbers if node.target is aten._assert_scalar.default):
        lines[source_of(node)].append(node)
    for (place, _), checks in lines.items():
        try:
            _assert_a_tensor(checks, numbers)
        except Exception as error:
            warn(f"the model's check at {place} is dropped: {one_line(error)}")
    for node in reversed(numbers):
        if node.target is not _ASSERT:
            graph.erase_node(node)
    return bool(calls or numbers)


def _kind(node: Node) -> str | None:
    message = arguments(node)["assert_msg"] if node.target is _ASSERT else ""
    return next(filter(message.startswith, (_WAITING, _ASYNCHRONOUS)), None)


def _before_lowering(inner: Callable[..., Any], program: Any, *args: Any, **kwargs: Any) -> Any:
    for gm in program.graph_module.modules():
        if isinstance(gm, GraphModule) and _name_own_checks(gm.graph):
            gm.recompile()
    return inner(program, *args, **kwargs)


def _keep_checks(gm: GraphModule) -> bool:
    own = [*filter(_kind, gm.graph.nodes)]
    for node in own:
        keep_check(node, on_the_host=_kind(node) == _WAITING)
    return bool(own)


def install(edits: Edits) -> None:
    around(edits, "pre_lowering", _before_lowering)
    rewrite(edits, route.NORMALIZE, Pass(_keep_checks, Purpose.REQUIRED))


def _root(x: Tensor) -> Tensor:
    CHECK((x > 0).all().item())
    return x.sqrt()


def cases() -> list[Case]:
    return [Case("a check of a tensor", _root, [(torch.ones(3),)], inspect=refuses_zeros)]
