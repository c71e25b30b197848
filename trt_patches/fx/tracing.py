"""Traces a function of plain PyTorch on the example values of some nodes, and splices it in."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental import proxy_tensor
from torch.overrides import TorchFunctionMode

from trt_patches.upstream.pytorch import (
    expression_of,
    is_fake,
    tree_leaves,
    tree_map,
    tree_map_only,
)

from .emit import emit, like_record, recording
from .families import packets
from .nodes import is_dynamic, packet_of, value_of

aten = torch.ops.aten
_ATTEND = aten.scaled_dot_product_attention.default
# Tracing would take these apart, but they are converted whole.
_WHOLE: dict[Any, Any] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), aten.matmul.default),
    F.linear: aten.linear.default,
    **dict.fromkeys((F.scaled_dot_product_attention, _ATTEND), _ATTEND),
}
_LAYOUTS = packets("sym_numel sym_stride sym_storage_offset")
_ARITHMETIC: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
}
_ARITHMETIC |= {"Pow": operator.pow, "Max": torch.sym_max, "Min": torch.sym_min}


class _AsConverted(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.reshape:  # an engine has no strides, so it needs no copy first
            sizes = args[1] if isinstance(args[1], Sequence) else args[1:]
            return aten._reshape_copy(args[0], list(sizes))
        if func not in _WHOLE:
            return func(*args, **kwargs)
        tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        with proxy_tensor.disable_proxy_modes_tracing():
            result = func(*args, **kwargs)
        operands = tree_map(tracer.unwrap_proxy, (args, kwargs))
        proxy = tracer.create_proxy("call_function", _WHOLE[func], *operands)
        return proxy_tensor.track_tensor_tree(result, proxy, constant=None, tracer=tracer)


class Traced:
    """`operands` may nest nodes in any way. The new nodes come from the same line as `like`."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        operands: Sequence[Any],
        like: Node,
        decompositions: Mapping[Any, Any],
    ) -> None:
        self._like = like
        self._inputs = [*dict.fromkeys(n for n in tree_leaves(operands) if isinstance(n, Node))]

        def flat(*values: Any) -> Tensor:
            given = dict(zip(self._inputs, values[len(self._sizes) :], strict=True))
            with _AsConverted():
                return function(*tree_map_only(Node, given.__getitem__, operands))

        with recording(like) as mode:
            examples = {node: _example(value_of(node), mode) for node in self._inputs}
            self._sizes = {
                (node, axis): size
                for node, value in examples.items()
                for axis, size in enumerate(getattr(value, "shape", ()))
                if is_dynamic(size)
            }
            tracer = proxy_tensor.make_fx(flat, decompositions)
            self._graph = tracer(*self._sizes.values(), *examples.values()).graph
            _without_layouts(self._graph)
        if self._graph.find_nodes(op="get_attr"):
            raise TypeError("a replacement cannot hold a tensor of its own")
        self.value = value_of(self._graph.output_node().args[0])

    def splice(self, old: Node, readers: Sequence[Node] = ()) -> None:
        """Makes the users of `old` use the result instead."""
        graph, place = old.graph, readers[0] if readers else old.next
        readers = readers or list(old.users)
        inputs = self._graph.find_nodes(op="placeholder")
        copies = dict(zip(inputs[len(self._sizes) :], self._inputs, strict=True))
        with graph.inserting_before(place):
            for size, where in zip(inputs, self._sizes, strict=False):
                copies[size] = emit(self._like, aten.sym_size.int, *where)
            for node in (n for n in self._graph.nodes if n.op == "call_function"):
                if node.target is aten.alias.default:
                    copies[node] = copies[node.args[0]]
                else:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
                    copies[node].meta = like_record(self._like, value_of(node))
        result = copies[self._graph.output_node().all_input_nodes[0]]
        if result not in self._inputs:
            result.meta["val"] = value_of(old)  # the rest of the graph relies on its strides
        for reader in readers:
            reader.replace_input_with(old, result)


def _without_layouts(graph: Graph) -> None:
    """Replaces reads of strides, which an engine lacks, by computed values.

    Tracing can read a size from a stride that equals it.
    """
    sizes = (node for node in graph.find_nodes(op="placeholder") if is_dynamic(value_of(node)))
    known = {expression_of(value_of(node)): node for node in sizes}

    def call(op: Any, *args: Any) -> Node:
        node = graph.call_function(op, args)
        node.meta["val"] = op(*value_of(args))
        return node

    def spelled(expression: Any) -> Any:
        if expression.is_number or expression in known:
            return known.get(expression) or int(expression)
        op = functools.partial(call, _ARITHMETIC[type(expression).__name__])
        return functools.reduce(op, map(spelled, expression.args))

    for node in [node for node in graph.nodes if packet_of(node) in _LAYOUTS]:
        with graph.inserting_before(node):
            node.replace_all_uses_with(spelled(expression_of(value_of(node))))


def _example(value: Any, mode: Any) -> Any:
    """Tracing tells tensors apart by their identity, and several nodes can share one record."""
    if not isinstance(value, Tensor):
        return value
    return (value if is_fake(value) else mode.from_tensor(value, static_shapes=True)).detach()
