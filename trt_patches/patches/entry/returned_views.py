"""Under torch.compile, leaves the last steps of a graph to PyTorch where an engine would lose them.

An engine returns new, contiguous tensors, and nothing else of its graph has any effect. But a graph
can end anywhere in a model, and the code after it may write through a view that the graph took.
"""

from __future__ import annotations

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.fx.aliases import example_of
from trt_patches.fx.nodes import source_of, tensors_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter
from trt_patches.upstream.pytorch import expression_of, hint_of, share_storage
from trt_patches.upstream.side_effects import ASSERT, ASSERT_LATER, SET_GRAD_MODE

PATCH = Patch(
    fault="Under torch.compile, a view of an input or of another result comes back as a copy, so a "
    "write to it after a graph break is lost. Results lose their strides, and an `assert` on a "
    "tensor and `torch.set_grad_enabled` are dropped.",
    fix="Has PyTorch take those views, and carry out those statements, after the engines have run.",
    symptoms=("view size is not compatible with input tensor's size and stride",),
)


def _overloads(node: Node) -> list[Any]:
    """Of the ATen operator that has the name of this method or function."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    packet: Any = getattr(torch.ops.aten, str(name).partition(".")[0], None)
    return [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]


def _changes_a_shape(node: Node) -> bool:
    assigns_data = "shallow_copy_data_" in str(node.target)  # as Dynamo records `x.data = y`
    return assigns_data or any(torch.Tag.inplace_view in op.tags for op in _overloads(node))


def _is_view(node: Node) -> bool:
    if not node.args or not isinstance(source := node.args[0], Node):
        return False
    if not (
        isinstance(example_of(source), Tensor) or _is_view(source)
    ):  # one of several new results
        return False
    own, given = tensors_of(example_of(node))[:1], tensors_of(example_of(source))
    if not any(share_storage(a, b) for a in own for b in given):
        return False
    if node.target is operator.getitem:  # an index that is a tensor may be written later
        return not any(tensors_of(example_of(index)) for index in node.all_input_nodes[1:])
    return node.target is getattr or any(op.is_view for op in _overloads(node))


def _origin(node: Node) -> Node:
    """Looks through the writes and casts that return their operand itself."""
    while isinstance(example_of(node), Tensor) and (
        same := [
            source for source in node.all_input_nodes if example_of(source) is example_of(node)
        ]
    ):
        node = same[0]
    return node


def _base(node: Node) -> Node:
    while _is_view(node := _origin(node)):
        node = node.all_input_nodes[0]
    return node


def _hint(size: Any) -> Any:
    return size if isinstance(size, int) else hint_of(size)


def _memory_order(x: Any) -> list[int] | None:
    """Its axes from the outermost inwards, unless that is their own order or is unknown."""
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
        return None
    strides = {axis: _hint(x.stride(axis)) for axis, n in enumerate(x.shape) if _hint(n) != 1}
    if not all(strides.values()):
        return None
    order = iter(sorted(strides, key=lambda axis: -strides[axis]))
    axes = [next(order) if axis in strides else axis for axis in range(x.dim())]
    return None if axes == sorted(axes) else axes


def _is_size(node: Node) -> bool:
    """Whether it follows from the sizes of the inputs alone."""
    reads_a_shape = node.target in ("size", "numel", getattr, torch.ops.aten.sym_size.int)
    return not tensors_of(example_of(node)) and all(
        _is_size(source) or (reads_a_shape and _origin(source).op == "placeholder")
        for source in node.all_input_nodes
    )


class _Ending:
    """A graph from the inputs of Dynamo's graph, and the results that it keeps, to its old ones."""

    def __init__(self, graph: Graph, shared: set[Node]) -> None:
        self.graph, self.kept, self._old = Graph(), list[Node](), graph
        inputs = graph.find_nodes(op="placeholder")
        self._made = {node: self.graph.placeholder(f"x{n}") for n, node in enumerate(inputs)}
        sizes = (node for node in inputs if isinstance(example_of(node), torch.SymInt))
        self._sizes = {node: expression_of(example_of(node)) for node in sizes}
        self._results = self.graph.placeholder("results")
        self._shared = shared  # the tensors whose views are taken here

    def result(self, node: Node) -> Node:
        """What Dynamo's graph is to return from now on."""
        if node not in self.kept:
            self.kept.append(node)
        return self.graph.call_function(operator.getitem, (self._results, self.kept.index(node)))

    def value(self, node: Node) -> Node:
        if (node := _origin(node)) not in self._made:
            is_repeated = _is_view(node) and _base(node) in self._shared
            if is_repeated or _is_size(node) or isinstance(example_of(node), torch.Size):
                self._made[node] = self.graph.node_copy(node, self.value)
            else:
                self._made[node] = self._laid_out(node)
        return self._made[node]

    def follow_inputs(self) -> None:
        """Dynamo passes no size whose input the backend has erased, as it does in 2.11."""
        left = self._old.find_nodes(op="placeholder")
        axes = {
            expression_of(size): (self._made[node], axis)
            for node in left
            for axis, size in enumerate(getattr(example_of(node), "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        for node in self._sizes.keys() - left:
            if self._made[node].users:
                with self.graph.inserting_after(self._results):
                    size = self.graph.call_method("size", axes[self._sizes[node]])
                self._made[node].replace_all_uses_with(size)
            self.graph.erase_node(self._made[node])

    def _laid_out(self, node: Node) -> Node:
        order = _memory_order(example_of(node))
        if order:
            with self._old.inserting_before(self._old.output_node()):
                node = self._old.call_method("permute", (node, order))
        made = self.result(node)
        if order or (node in self._shared and isinstance(example_of(node), Tensor)):
            made = self.graph.call_method("contiguous", (made,))  # a part in PyTorch may not be
        if order:
            made = self.graph.call_method("permute", (made, [*map(order.index, sorted(order))]))
        return made


def _backend(proceed: Proceed, call: Arguments) -> Any:
    gm: GraphModule = call["gm"]
    graph, output = gm.graph, gm.graph.output_node()
    if any(map(_changes_a_shape, graph.nodes)):  # its examples no longer say what a view was of
        return proceed(call)
    results = {*map(_origin, output.all_input_nodes)}
    counts = Counter(map(_base, results))
    bases = {_base(node) for node in results if _is_view(node)}
    shared = {base for base in bases if counts[base] > 1 or base.op == "placeholder"}
    checks = [node for node in graph.nodes if node.target is ASSERT_LATER]
    modes = [node.args for node in graph.nodes if node.target is SET_GRAD_MODE][-1:]
    modes = [mode for mode in modes if mode != (torch.is_grad_enabled(),)]
    computed = (node for node in results if node.op != "placeholder")
    if not (shared or checks or modes or any(_memory_order(example_of(node)) for node in computed)):
        return proceed(call)

    compilation.note(__name__)
    ending = _Ending(graph, shared)
    for node in checks:
        # Dynamo makes an `assert` asynchronous, and on a GPU its failure would break CUDA.
        check = ASSERT if (source_of(node)[1] or "").startswith("assert") else ASSERT_LATER
        ending.graph.call_function(check, (ending.result(node.all_input_nodes[0]), *node.args[1:]))
        graph.erase_node(node)
    ending.graph.output(map_arg(output.args[0], ending.value))
    with ending.graph.inserting_before(ending.graph.output_node()):
        for mode in modes:
            ending.graph.call_function(SET_GRAD_MODE, mode)
    output.args = (tuple(ending.kept),)
    gm.recompile()
    compiled = proceed(call)
    ending.follow_inputs()
    finish = GraphModule({}, ending.graph).forward
    return lambda *inputs: finish(*inputs, compiled(*inputs))


def install(edits: Edits) -> None:
    enter(edits, ["backend"], _backend)


def _reaches_the_input(case: Case, compile: Compile) -> str | None:
    x = case.samples[0][0].clone()
    compile(case)(x)[0].zero_()
    return "a write to the view is lost" if x[0].any() else None


def cases() -> list[Case]:
    return [
        Case(
            "a view of an input",
            lambda x: (x[0], x.sin()),
            rows()[:1],
            frontend="torch.compile",
            inspect=_reaches_the_input,
        )
    ]
