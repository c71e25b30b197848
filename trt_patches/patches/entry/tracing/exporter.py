"""Exports one module with its examples, over any ranges and at any sizes."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from trt_patches.errors import package_of
from trt_patches.fx.marks import DECIDED
from trt_patches.patching import compilation
from trt_patches.upstream.pytorch import (
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

from .assignments import Assignments
from .lengths import Lengths
from .objects import Objects

Axis = tuple[int, int]  # the place of a tensor among the flat inputs, and one of its axes
Ranges = Mapping[Axis, Any]  # a `Dim` for each dynamic axis
_NOT_THE_MODEL = "torch", "trt_patches", "torch_tensorrt", "sympy", "contextlib"


class Exporter:
    def __init__(self, module: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        takes_any = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        compilation.note(__name__, takes_any)
        self._module, self._options = _with_named_arguments(module, args, kwargs), options
        self.leaves, self._layout = tree_flatten(distinct((args, kwargs)))
        self.objects = Objects()  # of the latest export
        self.assignments = Assignments(module)
        self._lengths = Lengths()

    @property
    def is_strict(self) -> bool:
        return bool(self._options.get("strict"))

    def ranges(self, dynamic_shapes: Mapping[Any, Any]) -> Ranges:
        """From the stock form, which has the dims of each argument by its place or its name."""
        args, kwargs = tree_unflatten(range(len(self.leaves)), self._layout)
        found: dict[Axis, Any] = {}

        def collect(place: int, dims: Any) -> None:
            found.update({(place, axis): dim for axis, dim in (dims or {}).items()})

        for key, places in (*enumerate(args), *kwargs.items()):
            if dynamic_shapes.get(key):
                tree_map(collect, places, dynamic_shapes[key])
        return found

    def examples(self, sizes: Mapping[Axis, int]) -> Any:
        return resized(tree_unflatten(self.leaves, self._layout), sizes)

    def export(self, ranges: Ranges, sizes: Mapping[Axis, int]) -> ExportedProgram:
        examples, shapes = self.examples(sizes), torch.export.ShapesCollection()
        for place, x in enumerate(tree_leaves(examples)):
            if dims := {axis: _wide(dim) for (at, axis), dim in ranges.items() if at == place}:
                shapes[x] = dims

        def trace() -> ExportedProgram:
            self.objects = Objects()
            with compilation.holding(self.assignments), contextlib.ExitStack() as hooks:
                if not self.is_strict:
                    hooks.enter_context(self.objects.taken_apart(self._module))
                    hooks.enter_context(self.assignments.watched(self._module))
                program = torch.export.export(
                    self._module, *examples, dynamic_shapes=shapes, **self._options
                )
            program.graph_module.meta[DECIDED] = True
            return program

        return self._lengths.kept_in(trace) if ranges and not self.is_strict else trace()


def resized(examples: Any, sizes: Mapping[Axis, int]) -> Any:
    """The positional and keyword inputs, with their values repeated or cut to those sizes."""
    leaves, layout = tree_flatten(examples)
    for (place, axis), size in sizes.items():
        if (length := (x := leaves[place]).shape[axis]) != size:
            leaves[place] = x.index_select(axis, torch.arange(size, device=x.device) % length)
    return tree_unflatten(leaves, layout)


def _wide(dim: Any) -> Any:
    """Export starts no range below 2, so it would take one from 1 to 2 for a constant."""
    return Dim(dim.__name__, min=dim.min, max=3) if dim.max == 2 else dim


def explain(error: Exception) -> None:
    """Puts the model's line and a way out before PyTorch's message. The error keeps its type."""
    steps = traceback.walk_tb(error.__traceback__)
    frames = [step for step in steps if package_of(step[0]) not in _NOT_THE_MODEL]
    frames = [step for step in frames if os.path.exists(step[0].f_code.co_filename)]
    lines = traceback.StackSummary.extract(iter(frames[-1:]))
    where = "".join(f" at {line.filename}:{line.lineno}\n  {line.line}" for line in lines)
    if error.args and isinstance(error.args[0], str):
        error.args = (
            f"trt_patches: PyTorch cannot export this model{where}\nIf it runs in eager with these "
            'inputs, torch.compile(model, backend="torch_tensorrt") serves it, and runs what '
            f"cannot be traced in Python.\n\n{error.args[0]}",
            *error.args[1:],
        )


def _with_named_arguments(module: Any, args: Any, kwargs: Any) -> Any:
    """Export cannot match ranges to what goes into `**kwargs`."""
    signature, kind = inspect.signature(module.forward), inspect.Parameter
    if all(name in signature.parameters for name in kwargs):
        return module
    names = [kind(f"arg_{i}", kind.POSITIONAL_OR_KEYWORD) for i in range(len(args))]
    names += [kind(name, kind.POSITIONAL_OR_KEYWORD) for name in kwargs]

    def forward(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    named = copy.copy(module)  # it shares the tables of weights and submodules
    named.forward = forward
    named.forward.__signature__ = inspect.Signature(names)
    return named


def distinct(examples: Any) -> Any:
    """Export would take one tensor in two places for one input."""
    seen: set[int] = set()

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.detach().clone().requires_grad_(tensor.requires_grad) if repeated else tensor

    return tree_map_only(torch.Tensor, fresh, examples)
