"""A non-strict export lifts a tensor once for each way in which the model can reach it.

A layer that is used twice has two, and so has a buffer that is also in a plain object, as in the
static cache of transformers. PyTorch cannot decompose a program that writes to one of such twins.
"""

from __future__ import annotations

import copy
from collections import defaultdict

from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind

from trt_patches.fx.aliases import written_bases

_STORED = InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR


def without_twins(program: ExportedProgram) -> ExportedProgram:
    """A program that has such a tensor only under its first name. The given one is kept."""
    specs = program.graph_signature.input_specs
    twins = _twins(program)
    if not twins or any(spec.target for spec in program.graph_signature.output_specs):
        return program
    graph = copy.deepcopy(program.graph)
    for node, original in zip(graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # a copy renames `input`, but the signature has that name
    inputs = graph.find_nodes(op="placeholder")
    for twin, first in twins.items():
        inputs[twin].replace_all_uses_with(inputs[first])
        graph.erase_node(inputs[twin])
    dropped = {specs[twin].target for twin in twins}
    signature = ExportGraphSignature(
        [spec for place, spec in enumerate(specs) if place not in twins],
        program.graph_signature.output_specs,
    )
    return ExportedProgram(
        program.graph_module,
        graph,
        signature,
        {name: value for name, value in program.state_dict.items() if name not in dropped},
        program.range_constraints,
        program.module_call_graph,
        program.example_inputs,
        {name: value for name, value in program.constants.items() if name not in dropped},
        verifiers=program.verifiers,
    )


def _twins(program: ExportedProgram) -> dict[int, int]:
    """By place among the inputs. Tied weights that are only read keep their names, for a refit."""
    specs, held = program.graph_signature.input_specs, program.state_dict | program.constants
    groups = defaultdict(list)
    for place, spec in enumerate(specs):
        if spec.kind in _STORED:
            groups[id(held[spec.target])].append(place)
    if all(len(group) == 1 for group in groups.values()):
        return {}
    inputs = program.graph.find_nodes(op="placeholder")
    written = set(written_bases(program.graph_module).ever)
    return {
        place: group[0]
        for group in groups.values()
        for place in group[1:]
        if any(inputs[each] in written for each in group)
    }
