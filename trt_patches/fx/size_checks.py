"""An assertion about the sizes of a graph's inputs, which needs only PyTorch to run."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from trt_patches.errors import PatchError
from trt_patches.upstream.pytorch import hint_of

from .expressions import Served, evaluated
from .nodes import is_dynamic, value_of

aten = torch.ops.aten
ASSERT = aten._assert_scalar.default
REFUSAL = "this program was compiled only for "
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
        graph.call_function(ASSERT, (holds, f"{REFUSAL}{served.description}")).meta["val"] = None
