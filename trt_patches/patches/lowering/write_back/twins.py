"""A non-strict export lifts a buffer a second time if the model reaches it through a plain object.

The static cache of transformers does that. PyTorch cannot decompose a program that writes to one of
two inputs that are the same tensor.
"""

from __future__ import annotations

import copy

from torch.export import ExportedProgram, ExportGraphSignature
from torch.export.graph_signature import InputKind


def without_twins(program: ExportedProgram) -> ExportedProgram:
    """A program that reads the buffer wherever it read such a constant. The given one is kept."""
    specs, held = program.graph_signature.input_specs, program.state_dict | program.constants
    buffers = {id(held[s.target]): n for n, s in enumerate(specs) if s.kind is InputKind.BUFFER}
    twins = {
        place: buffers[id(held[spec.target])]
        for place, spec in enumerate(specs)
        if spec.kind is InputKind.CONSTANT_TENSOR and id(held[spec.target]) in buffers
    }
    if not twins or any(spec.target for spec in program.graph_signature.output_specs):
        return program
    graph = copy.deepcopy(program.graph)
    inputs = graph.find_nodes(op="placeholder")
    for twin, buffer in twins.items():
        inputs[twin].replace_all_uses_with(inputs[buffer])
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
        program.state_dict,
        program.range_constraints,
        program.module_call_graph,
        program.example_inputs,
        {name: value for name, value in program.constants.items() if name not in dropped},
        verifiers=program.verifiers,
    )
