"""Takes the writes out of a graph before it is lowered, and adds them back after the engines.

In between, the graph is pure: written buffers are inputs, and whatever the writes need is an
output. No upstream pass can then drop a write, freeze a buffer or move a read past a write. The
checks that other patches have marked go the same way, and run before the writes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen
from torch.fx.node import map_arg

from trt_patches.fx.marks import CHECKS, REPLAYS_A_WRITE, STATE, WRITES
from trt_patches.fx.nodes import value_of
from trt_patches.upstream import aliasing
from trt_patches.upstream.pytorch import codegen_of, real_tensors, schema_of

from .reinplace import writes_between
from .replay import replay
from .shared_memory import SharedMemoryCheck

aten = torch.ops.aten


def written_tensors(gm: GraphModule) -> dict[Node, Node]:
    """The inputs and buffers that an exported module writes to, each with its `copy_`."""
    copies = gm.graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {c.args[0]: c for c in copies if c.args[0].op in ("placeholder", "get_attr")}


def may_write_in_place(target: Node, copy: Node) -> bool:
    """Whether the engine itself may update the tensor: nothing needs its old contents."""
    final = copy.args[1]
    if not isinstance(final, Node) or final.args[:1] != (target,) or not aliasing.eligible(final):
        return False

    def for_shape_only(user: Node) -> bool:
        copies = (u.target is aten.copy.default and u.args[1] is not user for u in user.users)
        return not user.users or (user.target is aten.slice.Tensor and all(copies))  # or a guard

    return all(user in (final, copy) or for_shape_only(user) for user in target.users)


class Mutations:
    """A small graph from a lowered graph's inputs and outputs to the writes and real outputs."""

    def __init__(self, gm: GraphModule, copies: Mapping[Node, Node]) -> None:
        self._graph = Graph()
        self._buffers: dict[int, tuple[str, torch.Tensor]] = {}  # by position among the inputs
        self._results: list[Node] = []  # our stand-in for each output of the lowered graph
        self._constants: dict[Node, torch.Tensor] = {}
        self._in_place: dict[str, list[Node]] = {}  # by name of a buffer's input: its writes

        targets = {self._as_input(gm, target): copy for target, copy in copies.items()}
        inputs = gm.graph.find_nodes(op="placeholder")
        self._inputs = [self._stand_in(node) for node in inputs]
        self._written = {inputs.index(target) for target in targets}
        tensors = dict(zip(inputs, self._inputs, strict=True))
        needed: dict[Node, Node] = {}
        fetch = functools.partial(self._fetch, tensors, set(targets), needed)

        checks = [node for node in gm.graph.nodes if CHECKS in node.meta]
        for node in checks:
            tensors[node] = self._graph.node_copy(node, fetch)
        for node in reversed(checks):
            if not node.users:
                gm.graph.erase_node(node)

        returned = {}
        for target, copy in targets.items():
            final: Any = copy.args[1]
            writes = writes_between(target, final)
            nodes = [replay(write, tensors[target], fetch) for write in writes]
            is_buffer = inputs.index(target) in self._buffers
            if may_write_in_place(target, copy):
                aliasing.allow(final)
                # If the caller passes a strided tensor, an engine writes only to a copy of it.
                reached = is_buffer and self._buffers[inputs.index(target)][1].is_contiguous()
                self._in_place[target.name] = nodes if reached else []
            # `self.state = new` looks like a write, but later calls must not change `new`.
            rebound = is_buffer and any(not w.path and w.op is aten.copy_.default for w in writes)
            copy.replace_all_uses_with(final)
            gm.graph.erase_node(copy)
            if not rebound:
                returned[final] = tensors[target]

        output = gm.graph.output_node()
        self._graph.output(map_arg(output.args[0], lambda node: returned.get(node) or fetch(node)))
        if not needed:  # the upstream pipeline needs an output: give it an operand
            self._route_one_operand(tensors, targets, needed)
        self._results = list(needed.values())
        output.args = (tuple(needed),)
        self._codegen = codegen_of(gm.graph)  # it nests the real inputs and outputs
        gm.graph.set_codegen(CodeGen())

    def settle(self, gm: GraphModule) -> None:
        """After lowering: keeps the outputs that became constants, and copies those that alias."""
        inputs = gm.graph.find_nodes(op="placeholder")
        written = {inputs[position] for position in self._written}
        output = gm.graph.output_node()
        kept: dict[Node, Node] = {}
        results: Any = output.args[0]
        for stand_in, node in zip(self._results, results, strict=True):
            if node.target is aten.clone.default and all(CHECKS in u.meta for u in stand_in.users):
                node = node.args[0] if node.args[0].op == "get_attr" else node  # as 2.15 returns it
            if node.op == "get_attr":
                with real_tensors():  # torch.compile lowers under a fake mode
                    self._constants[stand_in] = operator.attrgetter(node.target)(gm).detach()
            elif _viewed_tensor(node) in written:  # in PyTorch it would change with the write
                with gm.graph.inserting_before(output):
                    kept[stand_in] = gm.graph.call_function(aten.clone.default, (node,))
                kept[stand_in].meta["val"] = value_of(node)
            else:
                kept[stand_in] = node
        self._results = list(kept)
        output.args = (tuple(kept.values()),)
        self._check_constants()

    def _check_constants(self) -> None:
        """A check of what is the same in every call is made once, now."""
        checks = [node for node in self._graph.nodes if CHECKS in node.meta]
        with real_tensors():
            read = {n for check in checks for n in check.all_input_nodes if n in self._constants}
            known = {node: self._constants[node].cpu() for node in read}
            for node in checks:
                if all(source in known for source in node.all_input_nodes):
                    call: Any = node.target
                    known[node] = call(*map_arg(node.args, known.__getitem__), **node.kwargs)
        for node in reversed(known):
            if not node.users:
                self._graph.erase_node(node)
                self._constants.pop(node, None)

    def attach(self, compiled: GraphModule) -> None:
        graph = compiled.graph
        inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
        results = output.args[0] if isinstance(output.args[0], (list, tuple)) else output.args
        given: dict[Node, Any] = dict(zip(self._results, results, strict=True))
        done = aliasing.written_inputs(compiled) & set(self._in_place)
        for write in (write for name in done for write in self._in_place[name]):
            self._graph.erase_node(write)
        self._graph.eliminate_dead_code()
        for node in self._graph.nodes:
            node.meta[REPLAYS_A_WRITE] = True

        names = [node.name for node in inputs]
        # State that was made in inference mode could be written only there.
        with _behind_inputs(graph), real_tensors(), torch.inference_mode(False):
            for position, (name, tensor) in self._buffers.items():
                # Like the weights, the state is the compiled module's own from here on.
                buffer = _hold(compiled, name, tensor.detach().clone(), inputs[position])
                inputs[position].replace_all_uses_with(buffer)
                given = {k: buffer if v is inputs[position] else v for k, v in given.items()}
                graph.erase_node(inputs[position])
                inputs[position] = buffer
            for number, (stand_in, tensor) in enumerate(self._constants.items()):
                given[stand_in] = _hold(compiled, f"_write_constant{number}", tensor, stand_in)
        given.update(zip(self._inputs, inputs, strict=True))
        with graph.inserting_before(output):
            output.args = (graph.graph_copy(self._graph, given),)
        graph.set_codegen(self._codegen)
        graph.lint()
        compiled.recompile()
        compiled.meta[WRITES] = sorted(self._written - self._buffers.keys())
        own = compiled.meta[STATE] = [name for name, _ in self._buffers.values()]
        if self._written:
            passed = names[: len(names) - len(own)]
            check = SharedMemoryCheck(passed, own, self._written, self._codegen)
            compiled.register_forward_pre_hook(check, with_kwargs=True)

    def _as_input(self, gm: GraphModule, target: Node) -> Node:
        if target.op == "placeholder":
            return target
        name, count = str(target.target), len(gm.graph.find_nodes(op="placeholder"))
        with _behind_inputs(gm.graph):
            lifted = gm.graph.placeholder(f"state_{target.name}")
        lifted.target, lifted.meta["val"] = lifted.name, value_of(target)
        for reader in gm.graph.find_nodes(op="get_attr"):
            if reader.target == name:
                reader.replace_all_uses_with(lifted)
                gm.graph.erase_node(reader)
        self._buffers[count] = name, operator.attrgetter(name)(gm)
        return lifted

    def _stand_in(self, node: Node) -> Node:
        with self._graph.inserting_before():
            stand_in = self._graph.placeholder(node.name)
        stand_in.meta["val"] = value_of(node)
        return stand_in

    def _fetch(
        self, tensors: dict[Node, Node], written: set[Node], needed: dict[Node, Node], node: Node
    ) -> Node:
        if node in tensors and node not in written:
            return tensors[node]
        # An engine would hand sizes over as tensors on the GPU, so they are computed again.
        if node.target is aten.sym_size.int and node.args[0] in tensors:
            return self._graph.node_copy(node, tensors.__getitem__)
        if isinstance(value_of(node), torch.SymInt) and node.target is not aten.sym_size.int:
            if all(isinstance(value_of(n), torch.SymInt) for n in node.all_input_nodes):
                return self._graph.node_copy(
                    node, functools.partial(self._fetch, tensors, written, needed)
                )
        if node not in needed:
            needed[node] = self._stand_in(node)
        return needed[node]

    def _route_one_operand(
        self, tensors: dict[Node, Node], targets: Mapping[Node, Node], needed: dict[Node, Node]
    ) -> None:
        used = [n for n, ours in tensors.items() if ours.users and n not in targets]
        for node in [n for n in used if isinstance(value_of(n), torch.Tensor)][-1:]:
            needed[node] = self._stand_in(node)
            tensors[node].replace_all_uses_with(needed[node])


def _behind_inputs(graph: Graph) -> Any:
    inputs = graph.find_nodes(op="placeholder")
    return graph.inserting_before(inputs[-1].next if inputs else None)


def _viewed_tensor(node: Node) -> Node:
    while node.op == "call_function" and node.args and isinstance(node.args[0], Node):
        schema = schema_of(node.target)
        is_view = schema is not None and any(r.alias_info is not None for r in schema.returns)
        if not is_view and node.target is not operator.getitem:
            break
        node = node.args[0]
    return node


def _hold(root: GraphModule, name: str, tensor: torch.Tensor, like: Node) -> Node:
    """Registers a buffer under a dotted name, and reads it in the graph."""
    *path, leaf = name.split(".")
    module: torch.nn.Module = root
    for part in path:
        if not hasattr(module, part):
            module.add_module(part, torch.nn.Module())
        module = getattr(module, part)
    if hasattr(module, leaf):
        delattr(module, leaf)
    module.register_buffer(leaf, tensor)
    node = root.graph.get_attr(name)
    node.meta["val"] = value_of(like)
    return node
