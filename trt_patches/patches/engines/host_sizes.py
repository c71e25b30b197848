"""Keeps dynamic sizes from passing in and out of engines, where either side can read its own."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor
from torch.export import Dim
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.conversion.limits import largest_size
from trt_patches.fx.emit import emit, recording
from trt_patches.fx.marks import CARRIES_A_SIZE
from trt_patches.fx.nodes import bounds, is_dynamic, known_equal, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around
from trt_patches.pipeline.outline import engine_calls
from trt_patches.upstream.pytorch import expression_of, hint_of, tree_leaves

PATCH = Patch(
    fault="When a model is split, dynamic sizes pass between its parts as tensors on the GPU. Each "
    "one makes the host wait, and keeps the module from being one CUDA graph.",
    fix="Reads such a size off a tensor that has it, on the side that needs it. Where an engine "
    "has no such tensor, it gets a vector of that length.",
)

_SIZE, _NEW = torch.ops.aten.sym_size.int, torch.ops.aten.new_zeros.default
_LONGEST_CARRIER = 2**24
Sources = Iterable[tuple[Node, Any]]  # nodes, each with its example value


def _partition(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    gm, support = inner(*args, **kwargs)
    if {_SIZE, f"torch.ops.{_SIZE}"} & set(kwargs.get("torch_executed_ops", ())):
        return gm, support
    before = set(gm.graph.nodes)
    for call, part in engine_calls(gm):
        steps = _compute_results_outside, _read_inputs_inside, _carry_inputs_in_shapes
        if [step for step in steps if step(call, part)]:
            compilation.note(__name__)
            part.recompile()
    for node in reversed(gm.graph.nodes):
        if node not in before and not node.users:
            gm.graph.erase_node(node)
    gm.recompile()
    return gm, support


def _read(size: Any, sources: Sources, graph: Graph) -> Node | None:
    for source, value in sources:
        for axis, other in enumerate(value.shape if isinstance(value, Tensor) else ()):
            if known_equal(size, other):
                node = graph.call_function(_SIZE, (source, axis))
                node.meta["val"] = size
                return node
    return None


def _compute_results_outside(call: Node, part: GraphModule) -> bool:
    output, graph = part.graph.output_node(), call.graph
    results: Any = output.args[0]
    picks = list(call.users)
    if isinstance(results, Node) or any(pick.target is not operator.getitem for pick in picks):
        return False
    given = dict(zip(part.graph.find_nodes(op="placeholder"), call.args, strict=True))
    sources: Any = [(node, value_of(node)) for node in graph.find_nodes(op="placeholder")]
    sources += [(outer, value_of(own)) for own, outer in given.items()]

    def outside(node: Node) -> Any:
        if found := given.get(node) or _read(value_of(node), sources, graph):
            return found
        if not all(isinstance(value_of(n), SymInt) for n in node.all_input_nodes):
            return None
        operands = {n: outside(n) for n in node.all_input_nodes}
        return None if None in operands.values() else graph.node_copy(node, operands.__getitem__)

    with graph.inserting_before(call):
        sizes = {node: outside(node) for node in results if isinstance(value_of(node), SymInt)}
    kept = [node for node in results if sizes.get(node) is None]
    if not 0 < len(kept) < len(results):
        return False
    for pick in picks:
        node = results[pick.args[1]]
        if node in kept and len(kept) > 1:
            pick.update_arg(1, kept.index(node))
        else:
            pick.replace_all_uses_with(call if node in kept else sizes[node])
            graph.erase_node(pick)
    output.args = (tuple(kept) if len(kept) > 1 else kept[0],)
    for node in reversed(part.graph.nodes):
        if node.op == "call_function" and isinstance(value_of(node), SymInt) and not node.users:
            part.graph.erase_node(node)
    if "val" in call.meta:
        call.meta["val"] = map_arg(output.args[0], value_of)
    return True


def _read_inputs_inside(call: Node, part: GraphModule) -> bool:
    inputs = list(part.graph.find_nodes(op="placeholder"))
    first = next(node for node in part.graph.nodes if node.op != "placeholder")
    for node in inputs:  # the partitioner puts each where it is first used
        first.prepend(node)
    sources, kept = [(node, value_of(node)) for node in inputs], []
    for (node, size), argument in zip(sources, call.args, strict=True):
        with part.graph.inserting_before(first):
            read = _read(size, sources, part.graph) if is_dynamic(size) else None
        if read:
            node.replace_all_uses_with(read)
            part.graph.erase_node(node)
        else:
            kept.append(argument)
    call.args = tuple(kept)
    return len(kept) < len(inputs)


def _is_a_length(size: Any) -> bool:
    """Whether it is a product of sizes, and so positive even where export has not looked, at 1."""
    if not (isinstance(size, SymInt) and is_dynamic(size)) or hint_of(size) is None:
        return False
    factors = (factor.as_base_exp()[0] for factor in sympy.Mul.make_args(expression_of(size)))
    is_a_product = all(factor.is_Symbol or factor.is_Integer for factor in factors)
    return is_a_product and bounds(size)[0] >= 1 and largest_size(size) <= _LONGEST_CARRIER


def _carry_inputs_in_shapes(call: Node, part: GraphModule) -> bool:
    """A runtime reads a shape on the host, but a number only after a round trip to the GPU."""
    given = dict(zip(part.graph.find_nodes(op="placeholder"), call.args, strict=True))
    tensors = [node for node in given if isinstance(value_of(node), Tensor)]
    if not tensors:
        return False
    like = max(tensors, key=lambda tensor: value_of(tensor).is_cuda)
    sizes = [node for node in given if _is_a_length(value_of(node))]
    for node in sizes:
        with recording(like):
            value = _NEW(value_of(like), [value_of(node)], dtype=torch.bool)
        with call.graph.inserting_before(call):
            carrier = call.graph.call_function(
                _NEW, (given[like], [given[node]]), {"dtype": torch.bool}
            )
        carrier.meta, node.meta = {"val": value, CARRIES_A_SIZE: True}, {"val": value}
        call.update_arg(list(given).index(node), carrier)
        readers = list(node.users)
        with part.graph.inserting_after(list(given)[-1]):
            read = emit(node, _SIZE, node, 0)
        for reader in readers:
            reader.replace_input_with(node, read)
    return bool(sizes)


def install(edits: Edits) -> None:
    for name in ("fast_partition", "global_partition"):
        around(edits, name, _partition)


def _split(x: Tensor) -> Tensor:
    rows = x.shape[0]
    y = (x * 2).reshape(rows * 2, -1).logcumsumexp(1)
    return y.reshape(rows, -1) + torch.arange(rows, device=x.device)[:, None]


def _passes_no_size(case: Case, compile: Compile) -> str | None:
    results = tree_leaves([value_of(call) for call, _ in engine_calls(compile(case))])
    return "an engine returns a size" if any(map(is_dynamic, results)) else None


def cases() -> list[Case]:
    return [
        Case(
            "a size on both sides of a fallback",
            _split,
            [(torch.randn(n, 4),) for n in (3, 5)],
            ({0: Dim("rows", min=2, max=8)},),
            may_fall_back=True,
            inspect=_passes_no_size,
        )
    ]
