"""Holds a program that the user has exported to the decisions that its model made on sizes.

With `Dim.AUTO` or `Dim.DYNAMIC`, export records those as guards, and stock drops them.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from trt_patches.fx.marks import DECIDED, REGION
from trt_patches.fx.nodes import bounds, is_dynamic, value_of
from trt_patches.patching import compilation
from trt_patches.patching.hooks import PreHook
from trt_patches.pipeline import Arguments, Proceed
from trt_patches.upstream.guards import guards_of, stored_guards
from trt_patches.upstream.pytorch import (
    argument_layouts,
    expression_of,
    is_being_traced,
    leaves_of_call,
    tree_flatten,
    tree_unflatten,
    user_inputs,
)

from . import fixing
from .copies import guards_of_copies
from .exporter import Axis
from .guards import only_rules_out_one
from .regions import Box, Region

_FARTHEST = 2**16  # the largest size at which a guard is tried, to see whether it can be false
_REMEMBERED = 1024  # combinations of sizes


class _Refuser(PreHook):
    def __init__(self, module: Any, program: ExportedProgram, region: Region, said: str) -> None:
        self._parameters = list(inspect.signature(module.forward).parameters)
        self._layouts = argument_layouts(program.call_spec.in_spec)
        self._region, self._said = region, said
        self._check = functools.lru_cache(_REMEMBERED)(self._check_anew)

    def __call__(self, module: Any, args: Any, kwargs: Any) -> None:
        if not is_being_traced():
            leaves = leaves_of_call(self._layouts, self._parameters, args, kwargs)
            self._check(*(leaves[place].shape[axis] for place, axis in self._region.axes))

    def _check_anew(self, *sizes: int) -> None:
        if not self._region.holds(dict(zip(self._region.axes, sizes, strict=True))):
            raise ValueError(
                f"this program was exported only for sizes where {self._said}, since the model "
                "takes another path elsewhere. Pass the model itself to torch_tensorrt.compile, "
                "which compiles each path"
            )


def _fixes_a_size(guard: Any) -> bool:
    """An operator has read it as a number. A remainder or a 1 only picks a kernel or a layout."""
    is_constant = isinstance(guard, sympy.Eq) and any(n.is_number and n != 1 for n in guard.args)
    return is_constant and "Mod(" not in str(guard)


def _guards_of_its_operators(program: ExportedProgram, axes: Collection[Axis]) -> list[Any]:
    """Tracing the graph again brings back the guards of PyTorch, but not those of the model."""
    if program.example_inputs is None:
        return []
    leaves, layout = tree_flatten(program.example_inputs)
    sizes = torch.export.ShapesCollection()
    for place in {place for place, _ in axes}:
        leaves[place] = leaves[place].detach()  # each is known by its identity
        sizes[leaves[place]] = {axis: torch.export.Dim.AUTO for at, axis in axes if at == place}
    module = program.module(check_guards=False)
    try:
        again = torch.export.export(module, *tree_unflatten(leaves, layout), dynamic_shapes=sizes)
    except Exception:  # then every guard holds, as it does for the program's own module
        return []
    return stored_guards(again, program)


def _dynamic_axes(program: ExportedProgram) -> tuple[dict[Axis, Any], Box]:
    sizes = {
        (place, axis): size
        for place, value in enumerate(value_of(user_inputs(program)))
        for axis, size in enumerate(getattr(value, "shape", ()))
        if is_dynamic(size) and expression_of(size).is_Symbol
    }
    spans = {at: bounds(size) for at, size in sizes.items()}
    box = {at: (int(low), int(max(min(high, _FARTHEST), low))) for at, (low, high) in spans.items()}
    return {at: expression_of(size) for at, size in sizes.items()}, box


def _gaps(program: ExportedProgram, axes: Mapping[Axis, Any], box: Box) -> list[Any]:
    """The guards that the program needs, and that are false somewhere in its ranges."""
    if not axes or DECIDED in program.graph_module.meta:
        return []
    place, axis = next(iter(axes))
    if recorded := guards_of(value_of(user_inputs(program)[place]).shape[axis]):
        guards = [guard for guard, is_own in recorded if is_own or _fixes_a_size(guard)]
        return Region(axes, guards).gaps(box)
    # It was loaded, and a file does not say where a guard comes from.
    guards = [g for g in stored_guards(program, program) if not only_rules_out_one(g)]
    gaps = Region(axes, guards).gaps(box)
    theirs = _guards_of_its_operators(program, axes) if gaps else []
    return [guard for guard in gaps if guard not in theirs]


def _described(
    program: ExportedProgram, axes: Mapping[Axis, Any], gaps: list[Any]
) -> tuple[Region, str]:
    """The sizes for which the program is right, and those in words."""
    inputs, used = user_inputs(program), set().union(*(guard.free_symbols for guard in gaps))
    firsts = {size: at for at, size in reversed([*axes.items()]) if size in used}
    names = {n: type(n)(f"{inputs[at[0]].name}.shape[{at[1]}]") for n, at in firsts.items()}
    said = " and ".join(str(guard.xreplace(names)) for guard in dict.fromkeys(gaps))
    return Region({at: size for size, at in firsts.items()}, gaps), said


def compile_program(proceed: Proceed, call: Arguments) -> Any:
    program = call["exported_program"]
    axes, box = _dynamic_axes(program)
    gaps = _gaps(program, axes, box)  # before lowering adds guards of its own
    if DECIDED not in program.graph_module.meta:
        from_one = {at: (1 if low == 2 else low, high) for at, (low, high) in box.items()}
        gaps += guards_of_copies(program, axes, from_one)
    with fixing.recorded() as fixed:
        compiled = proceed(call)
    if (gaps := gaps + Region(axes, fixed).gaps(box)) and isinstance(compiled, GraphModule):
        compilation.note(__name__)
        region, said = _described(program, axes, gaps)
        compiled.meta[REGION] = region.served({}, region.guards, f"sizes where {said}")
        hook = _Refuser(compiled, program, region, said)
        compiled.register_forward_pre_hook(hook, with_kwargs=True)
    return compiled
