"""One exported program, and the sizes that it serves."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram

from trt_patches.fx.nodes import is_dynamic, ranges_of, value_of
from trt_patches.upstream.pytorch import expression_of, user_inputs, value_range

from .objects import Objects
from .regions import Box, Region


@dataclass
class Part:
    program: ExportedProgram
    region: Region
    box: Box
    objects: Objects
    refuses_zero: bool = False  # although a range was declared from 0

    def narrow(self) -> None:
        """Profiles and input checks are read off the ranges of the program's symbols."""
        inputs = value_of(user_inputs(self.program))
        for (place, axis), (low, high) in self.box.items():
            size = inputs[place].shape[axis]
            if is_dynamic(size) and (symbol := expression_of(size)).is_Symbol:
                # PyTorch takes a range of one value for a constant, and starts none below 2.
                end = max(high, low + 1, 3)
                ranges_of(size)[symbol] = value_range(max(low, 2), end)
                self.program.range_constraints[symbol] = value_range(low, end)

    def keep_as_state(self, buffers: Collection[str]) -> bool:
        """A buffer that a program only reads would be frozen, so it now writes each to itself."""
        program = self.program
        graph, held = program.graph, program.state_dict | program.constants
        state = {id(held[name]) for name in buffers}  # which it may read under another name
        inputs = zip(
            graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
        )
        read = [node for node, spec in inputs if node.users and id(held.get(spec.target)) in state]
        with graph.inserting_before(graph.output_node()):
            for node in read:
                write = graph.call_function(torch.ops.aten.copy_.default, (node, node))
                write.meta["val"] = value_of(node)
        program.graph_module.recompile()
        return bool(read)
