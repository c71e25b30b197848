"""A model that takes several paths over its ranges is saved as one program for each.

Control flow in an exported program cannot hand an engine to a branch. So the file is the first
part's program, with the others' files inside it. Each program asserts that it has a call's sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.errors import PatchError
from trt_patches.fx.expressions import Served, evaluated
from trt_patches.fx.marks import RECORD
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.upstream.pytorch import hint_of, inputs_in_order

aten = torch.ops.aten
_ASSERT = aten._assert_scalar.default
_REFUSAL = "this program was compiled only for "
_REMEMBERED = 1024  # combinations of sizes
# Functions of sizes by their names in SymPy. Each is applied to its arguments from left to right.
_BINARY: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "And": operator.and_,
    "Or": operator.or_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
}


def assert_sizes(graph: Graph, inputs: Sequence[Node], served: Served) -> None:
    """The new nodes record plain numbers, since the program's symbols would decide some of them."""

    def emit(function: Any, *args: Any) -> Node:
        node = graph.call_function(function, args)
        node.meta["val"] = function(*value_of(args))
        return node

    def floor(x: Any) -> Node:
        return emit(math.trunc, emit(operator.floordiv, x, 1))

    unary: dict[str, Any] = {
        "Not": functools.partial(emit, torch.sym_not),
        "ToFloat": functools.partial(emit, torch.sym_float),
        "TruncToInt": functools.partial(emit, math.trunc),
        "FloorToInt": floor,
        "CeilToInt": lambda x: emit(operator.neg, floor(emit(operator.neg, x))),
    }

    def computed(expression: Any) -> Any:
        if not expression.args:
            return evaluated(expression, sizes)
        name, args = type(expression).__name__, [*map(computed, expression.args)]
        if name in _BINARY:
            return functools.reduce(functools.partial(emit, _BINARY[name]), args)
        if name in unary:
            return unary[name](*args)
        raise PatchError(
            f"trt_patches: a saved program cannot test {expression}, which decides the model's "
            f"path. Compile and save it for a range that has one path, within {served.description}"
        )

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        sizes = {}
        for (place, axis), symbol in served.symbols.items():
            node = sizes[symbol] = graph.call_function(aten.sym_size.int, (inputs[place], axis))
            size = value_of(inputs[place]).shape[axis]
            node.meta["val"] = hint_of(size) if is_dynamic(size) else int(size)
        conditions = map(computed, served.conditions)
        holds = functools.reduce(functools.partial(emit, operator.and_), conditions)
        graph.call_function(_ASSERT, (holds, f"{_REFUSAL}{served.description}")).meta["val"] = None


def _assertion(part: Any) -> Node:
    asserts: list[Node] = part.graph.find_nodes(op="call_function", target=_ASSERT)
    return next(node for node in asserts if str(node.args[1]).startswith(_REFUSAL))


def _sizes_of(part: Any) -> str:
    return str(_assertion(part).args[1]).removeprefix(_REFUSAL)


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
    """Calls the first part that has a call's sizes."""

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
        try:
            return next(number for number, part in enumerate(self.parts) if _serves(part, shapes))
        except (TypeError, IndexError, ZeroDivisionError):  # the first part says what is wrong
            return 0
        except StopIteration:
            given = [list(shape) for shape in shapes if shape is not None]
            served = "; and for ".join(map(_sizes_of, self.parts))
            raise ValueError(f"the inputs have shapes {given}, but {_REFUSAL}{served}") from None
