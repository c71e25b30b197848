"""The guards of an exported program, which say for which sizes its trace holds."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from .pytorch import expression_of, shape_env_of, tree_unflatten, user_inputs


def guards_of(size: Any) -> list[tuple[Any, bool]]:
    """The guards of the trace that made this size, each with whether the model's code asked."""
    env, own = shape_env_of(size), str(Path(torch.__file__).parent)

    def is_the_models(place: Any) -> bool:
        file = getattr(place.framework_loc, "filename", own)
        is_traced_by_dynamo = Path(file).parts[-3:] == ("_dynamo", "variables", "tensor.py")
        return is_traced_by_dynamo or not Path(file).is_relative_to(own)

    return [(env.replace(guard.expr), is_the_models(guard.sloc)) for guard in env.guards]


def stored_guards(program: ExportedProgram, like: ExportedProgram) -> list[Any]:
    """The guards that survive saving, in the symbols of a program that has the same inputs.

    They are Python code, which `program.module()` runs too.
    """
    values = [node.meta.get("val") for node in user_inputs(like)]
    args, kwargs = tree_unflatten(values, like.call_spec.in_spec)
    signature: Any = program.module_call_graph[0].signature
    inputs = dict(zip(signature.forward_arg_names or (), args, strict=False)) | kwargs
    for name, value in list(inputs.items()):  # `*rest` is recorded as rest_0, rest_1 and so on
        stem, _, place = name.rpartition("_")
        if place.isdigit() and isinstance(inputs.setdefault(stem, []), list):
            inputs[stem] = [*inputs[stem], value]
    inputs |= {"flat_args": values, "kwargs": inputs.get("kwargs", kwargs)}
    scope = {"L": inputs, "math": math, "torch": torch, "min": torch.sym_min, "max": torch.sym_max}
    found = []
    for code in program._guards_code:
        try:
            truth = eval(code, scope)
        except (LookupError, NameError, AttributeError):  # it names something that is no input
            continue
        found += [expression_of(truth)] if isinstance(truth, torch.SymBool) else []
    return found
