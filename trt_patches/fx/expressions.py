"""Expressions of sizes, and their values for whole arrays of sizes at once."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import sympy

_FOLDED = {
    "Add": np.add,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "FloorDiv": np.floor_divide,
    "Mod": np.mod,
    "PythonMod": np.mod,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
}


class Served(NamedTuple):
    """The sizes that one program serves."""

    symbols: Mapping[tuple[int, int], Any]  # by the place of an input and its axis
    conditions: list[Any]
    description: str


def evaluated(expression: Any, values: Mapping[Any, Any]) -> Any:
    if expression.is_Symbol:
        return values[expression]
    if not expression.args:
        return (int if expression.is_Integer else float if expression.is_number else bool)(
            expression
        )
    args = [evaluated(arg, values) for arg in expression.args]
    if function := _FOLDED.get(type(expression).__name__):
        with np.errstate(all="ignore"):  # a size that divides can be 0 outside the guards
            return functools.reduce(function, args)
    one = functools.cache(lambda *at: evaluated(expression.func(*map(sympy.sympify, at)), {}))
    return np.array(np.frompyfunc(one, len(args), 1)(*args), ndmin=1).astype(float)
