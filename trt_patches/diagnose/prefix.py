"""The first few operators of an exported program, as a program of their own."""

from __future__ import annotations

import copy
import dataclasses
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node

from trt_patches.fx.nodes import tensors_of, value_of
from trt_patches.upstream.pytorch import share_storage, tree_structure

aten = torch.ops.aten
LAST = "trt_patches_last"  # in meta["custom"], which decomposition hands on


def whole(program: ExportedProgram) -> ExportedProgram:
    """A copy, since compiling edits the graph."""
    graph, copies = Graph(), dict[Node, Node]()
    for node in program.graph.nodes:
        _copy(node, graph, copies)
    return _rebuilt(program, graph, program.graph_signature.output_specs, None)


def _copy(node: Node, graph: Graph, copies: dict[Node, Node]) -> None:
    copies[node] = graph.node_copy(node, copies.__getitem__)
    copies[node].name = node.name  # the signature has it, and copying renames such as `input`


def prefix(program: ExportedProgram, last: Node) -> ExportedProgram:
    """The prefix as a program.

    It returns every value that later operators would read, so that an error stays visible.
    """
    graph, copies = Graph(), dict[Node, Node]()
    beyond = False
    for node in program.graph.nodes:
        if not beyond or (node.target is operator.getitem and node.args[0] in copies):
            _copy(node, graph, copies)
        beyond = beyond or node is last
    copies[last].meta["custom"] = {**last.meta.get("custom", {}), LAST: True}

    by_name = {node.name: ours for node, ours in copies.items()}
    specs = program.graph_signature.output_specs
    writes = [s for s in specs if s.kind != OutputKind.USER_OUTPUT and s.arg.name in by_name]
    live = [
        ours
        for node, ours in copies.items()
        if node.op == "call_function"
        and isinstance(value_of(node), torch.Tensor)
        and (node is last or any(user not in copies for user in node.users))
    ]
    outputs = [_distinct(graph, node) for node in live]
    graph.output((*(by_name[spec.arg.name] for spec in writes), *outputs))
    results = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(n.name), None) for n in outputs]
    return _rebuilt(program, graph, writes + results, tree_structure(tuple(range(len(outputs)))))


def _distinct(graph: Graph, node: Node) -> Node:
    """Unpatched engines can lose an output that is also an input or another output."""
    value = value_of(node)
    if value.dtype in (torch.uint8, torch.int8):  # an engine computes with neither
        widened = graph.call_function(aten._to_copy.default, (node,), {"dtype": torch.float32})
        widened.meta["val"] = value.float()
        return widened
    aliases = any(share_storage(value, other) for other in tensors_of(node.args))
    if not aliases or value.is_complex():
        return node
    same = aten.logical_and.default if value.dtype == torch.bool else aten.maximum.default
    result = graph.call_function(same, (node, node))
    result.meta["val"] = value
    return result


def _rebuilt(
    program: ExportedProgram, graph: Graph, outputs: list[OutputSpec], nesting: Any
) -> ExportedProgram:
    root = program.module_call_graph[0]
    assert root.signature is not None
    signature = dataclasses.replace(root.signature, out_spec=nesting or root.signature.out_spec)
    return ExportedProgram(
        root=program.graph_module,
        graph=graph,
        graph_signature=ExportGraphSignature(
            *copy.deepcopy((program.graph_signature.input_specs, outputs))
        ),
        state_dict=program.state_dict,
        range_constraints=program.range_constraints,
        module_call_graph=[dataclasses.replace(root, signature=signature)],
        example_inputs=program.example_inputs,
        constants=program.constants,
        verifiers=program.verifiers,
    )
