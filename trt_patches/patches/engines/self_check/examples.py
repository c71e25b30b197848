"""Takes the user's examples and ranges from the entry point, for the graph that is compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from trt_patches.fx.nodes import value_of
from trt_patches.patching import compilation
from trt_patches.reference.data import example_in
from trt_patches.reference.sizes import Spans, spans_of
from trt_patches.upstream.calls import inputs_of
from trt_patches.upstream.pytorch import is_fake, tree_leaves, user_inputs


@dataclass
class Given:
    """For each input that is a tensor: what the user passed, and the example of the export."""

    candidates: Sequence[Sequence[Any]] = ()
    spans: Spans = field(default_factory=dict)

    def examples(self, inputs: Sequence[Node]) -> list[Any]:
        """Written buffers come last among the inputs, and have none."""
        tensors = [node for node in inputs if isinstance(value_of(node), torch.Tensor)]
        found = {
            node: next((t for t in map(example_in, some) if t is not None), None)
            for node, some in zip(tensors, self.candidates, strict=False)
        }
        return [found.get(node) for node in inputs]


def given() -> Given:
    entered = compilation.current().calls
    if backend := entered.get("backend"):  # with higher-order operators, its samples have no values
        tensors = (x for x in backend["sample_inputs"] if isinstance(x, torch.Tensor))
        return Given([[x] * (not is_fake(x)) for x in tensors])
    call, outer = entered.get("dynamo.compile", {}), entered.get("compile")
    if not isinstance(program := call.get("exported_program"), ExportedProgram):
        return Given()
    calls = [inputs_of(outer or call)]
    # Where `torch_tensorrt.compile` has exported the model, it has made the example up.
    if program.example_inputs and (outer is None or isinstance(outer["module"], ExportedProgram)):
        calls.append(program.example_inputs)
    recorded = [value_of(node) for node in user_inputs(program)]
    order = program.call_spec.in_spec.child(1).context
    leaves = [tree_leaves((args, [named.get(key) for key in order])) for args, named in calls]
    candidates = [
        [some[place] for some in leaves if len(some) == len(recorded)]
        for place, value in enumerate(recorded)
        if isinstance(value, torch.Tensor)
    ]
    return Given(candidates, spans_of(program.range_constraints))
