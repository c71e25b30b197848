"""Copies a compiled module into one graph of operators, as a saved program has it.

Nothing is traced. Every node keeps the example value that it was compiled with, so sizes keep their
symbols, and no engine is asked for a shape.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import CustomObjArgument
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from trt_patches import upstream
from trt_patches.fx.emit import emit, recording, spell_views_in_aten
from trt_patches.fx.marks import VIEW_IN_ATEN
from trt_patches.fx.nodes import tensors_of, value_of
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.pytorch import codegen_of, is_fake, schema_of, tree_leaves

aten = torch.ops.aten
_KEPT = "val", "stack_trace", "unbacked_bindings", VIEW_IN_ATEN
_NUMBERS: dict[Any, torch.dtype] = {
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float32),
}


def can_flatten(module: Any) -> bool:
    """Whether it still has its example values, which a module that was pickled has lost."""
    if not isinstance(module, GraphModule) or not hasattr(codegen_of(module.graph), "pytree_info"):
        return False
    inputs = tensors_of(list(module.graph.find_nodes(op="placeholder")))
    return bool(inputs) and all(map(is_fake, inputs)) and _has_known_parts(module)


def _has_known_parts(gm: GraphModule) -> bool:
    for node in gm.graph.find_nodes(op="call_module"):
        part = gm.get_submodule(node.target)
        if isinstance(part, GraphModule):
            is_known = _has_known_parts(part)
        else:
            is_engine = stock.savable_engine(part) is not None and "val" in node.meta
            is_known = is_engine or _only_checks(node)
        if not is_known:
            return False
    return True


def _only_checks(node: Node) -> bool:
    """Export's own check of the inputs, which loading puts back."""
    return node.op == "call_module" and node.target == "_guards_fn"


class Flattened:
    """Weights, buffers and engines are the first inputs of `graph`, and `held` has them."""

    def __init__(self, compiled: GraphModule) -> None:
        self.graph = Graph()
        self.held: dict[Node, tuple[str, Any]] = {}  # each with its dotted name
        self.branches = torch.nn.Module()  # the graphs that control flow calls
        self.inputs = [self._input(node) for node in compiled.graph.find_nodes(op="placeholder")]
        self._like = next(node for node in self.inputs if tensors_of(node))
        self._by_identity: dict[int, Node] = {}
        self.graph.output(tuple(tree_leaves(self._inline(compiled, self.inputs))))
        spell_views_in_aten(self.graph)

    def _input(self, old: Node) -> Node:
        node = self.graph.placeholder(old.name)
        node.meta["val"] = old.meta.get("val")
        return node

    def _inline(self, gm: GraphModule, inputs: Sequence[Any]) -> Any:
        copies = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in gm.graph.nodes:
            if node.op not in ("placeholder", "output") and not _only_checks(node):
                copies[node] = self._copy(gm, node, *map_arg((node.args, node.kwargs), copies.get))  # type: ignore[arg-type]
        return map_arg(gm.graph.output_node().args[0], copies.__getitem__)

    def _copy(self, gm: GraphModule, old: Node, args: Any, kwargs: Any) -> Any:
        if old.op == "get_attr":
            return self._hold(str(old.target), operator.attrgetter(str(old.target))(gm))
        if old.op == "call_module":
            part = gm.get_submodule(str(old.target))
            is_graph = isinstance(part, GraphModule)
            return self._inline(part, args) if is_graph else self._run_engine(old, part, args)  # type: ignore[arg-type]
        if old.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]  # one result of a part that was inlined
        if "val" not in old.meta:
            return emit(self._like, old.target, *args, **kwargs)
        if schema := schema_of(old.target):  # PyTorch loads a default for no argument named `from`
            left_out = schema.arguments[len(args) :]
            if any(entry.name == "from" for entry in left_out):
                named = dict(kwargs)
                rest = [named.pop(e.name, e.default_value) for e in left_out if not e.kwarg_only]
                args, kwargs = (*args, *rest), named
        node = self.graph.create_node(old.op, old.target, args, kwargs, old.name)
        node.meta = {key: old.meta[key] for key in _KEPT if key in old.meta}
        return node

    def _hold(self, name: str, held: Any) -> Node:
        """A weight that several parts read is held once."""
        if id(held) in self._by_identity:
            return self._by_identity[id(held)]
        if isinstance(held, GraphModule):
            self.branches.add_module(name := f"branch_{len(self._by_identity)}", held)
            node = self.graph.get_attr(name)
        else:
            while any(name == taken for taken, _ in self.held.values()):
                name += "_"
            with self.graph.inserting_before(self.inputs[0]):
                node = self.graph.placeholder(f"held_{len(self.held)}")
            self.held[node] = name, held
            with recording(self._like) as mode:
                node.meta["val"] = (
                    mode.from_tensor(held, static_shapes=True)
                    if isinstance(held, Tensor)
                    else CustomObjArgument(node.name, class_fqn="")
                )
        return self._by_identity.setdefault(id(held), node)

    def _run_engine(self, old: Node, module: Any, args: Sequence[Any]) -> Any:
        """What the engine's module does in Python around the call becomes nodes."""
        device = stock.device_of(module.settings)
        inputs = [self._bound(x, device, stock.number_rank(module, n)) for n, x in enumerate(args)]
        engine = self._hold(f"{old.name}_engine", stock.savable_engine(module))
        call = self.graph.call_function(torch.ops.tensorrt.execute_engine.default, (inputs, engine))
        values = tree_leaves(old.meta["val"])
        with recording(self._like):
            call.meta["val"] = [
                torch.empty((), dtype=_NUMBERS[type(v)], device=device)
                if type(v) in _NUMBERS
                else v
                for v in values
            ]
        results = [emit(self._like, operator.getitem, call, n) for n in range(len(values))]
        if getattr(module, "aliased_io", None):  # loading would drop a call that only writes
            emit(self._like, aten._assert_tensor_metadata.default, results[0])
        for n, value in enumerate(values):
            if type(value) in _NUMBERS and upstream.does("sizes as engine outputs"):
                results[n] = self.graph.call_function(aten.item.default, (results[n],))
                results[n].meta["val"] = value
        return results[0] if len(results) == 1 else results

    def _bound(self, x: Any, device: torch.device, rank: int) -> Node:
        """The C++ runtime reads a tensor right only if it is contiguous and on the engine's GPU."""
        if type(value := value_of(x)) in _NUMBERS:
            dtype = _NUMBERS[type(value)]
            return emit(self._like, aten.full.default, [1] * rank, x, dtype=dtype, device=device)
        if value.device != device:
            x = emit(self._like, aten.to.device, x, device, value.dtype)
        return emit(self._like, aten.contiguous.default, x)
