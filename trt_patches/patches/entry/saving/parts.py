"""A model that takes several paths over its ranges is saved as one program for each.

Control flow in an exported program cannot hand an engine to a branch. So the file is the first
part's program, with the others' files inside it. Each program asserts that it has a call's sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.fx.marks import RECORD
from trt_patches.fx.nodes import is_dynamic, tensors_of
from trt_patches.fx.size_checks import ASSERT, REFUSAL
from trt_patches.upstream.pytorch import inputs_in_order

aten = torch.ops.aten
_REMEMBERED = 1024  # combinations of sizes


def _assertion(part: Any) -> Node:
    asserts: list[Node] = part.graph.find_nodes(op="call_function", target=ASSERT)
    return next(node for node in asserts if str(node.args[1]).startswith(REFUSAL))


def _sizes_of(part: Any) -> str:
    return str(_assertion(part).args[1]).removeprefix(REFUSAL)


def _has_dynamic_inputs(part: Any) -> bool:
    return any(is_dynamic(x.shape) for x in tensors_of([*part.graph.find_nodes(op="placeholder")]))


def _serves(part: Any, shapes: Sequence[Any]) -> bool:
    """Runs just the assertion of a loaded part."""
    inputs = part.graph.find_nodes(op="placeholder")

    @functools.cache
    def value(node: Any) -> Any:
        if node.target is aten.sym_size.int:
            return shapes[inputs.index(node.args[0])][node.args[1]]
        return node.target(*map_arg(node.args, value))

    return bool(value(_assertion(part).all_input_nodes[0]))


class LoadedParts(torch.nn.Module):
    """Calls the first part that has a call's sizes, or a static one before any other."""

    def __init__(self, modules: Sequence[GraphModule]) -> None:
        super().__init__()
        self.parts, self._numbers = torch.nn.ModuleList(modules), dict[Any, int]()
        listed = [{"sizes": _sizes_of(part), "runs_in": "engines"} for part in modules]
        self.meta = {RECORD: {"parts": listed}}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves = inputs_in_order(cast(GraphModule, self.parts[0]), args, kwargs)
        shapes = tuple(getattr(leaf, "shape", None) for leaf in leaves)
        if (number := self._numbers.get(shapes)) is None:
            if len(self._numbers) == _REMEMBERED:
                self._numbers.clear()
            number = self._numbers[shapes] = self._number_for(shapes)
        return self.parts[number](*args, **kwargs)

    def _number_for(self, shapes: Sequence[Any]) -> int:
        parts = sorted(enumerate(self.parts), key=lambda each: _has_dynamic_inputs(each[1]))
        try:
            return next(number for number, part in parts if _serves(part, shapes))
        except (TypeError, IndexError, ZeroDivisionError):  # the first part says what is wrong
            return 0
        except StopIteration:
            given = [list(shape) for shape in shapes if shape is not None]
            served = "; and for ".join(map(_sizes_of, self.parts))
            raise ValueError(f"the inputs have shapes {given}, but {REFUSAL}{served}") from None
