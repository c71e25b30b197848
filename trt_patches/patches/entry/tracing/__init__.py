"""How `torch_tensorrt.compile` exports a module."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.hooks import PreHook
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter
from trt_patches.upstream.calls import inputs_of, is_torchscript
from trt_patches.upstream.pytorch import (
    key_get,
    keystr,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
)

from .guards import LAYING_OUT, export_over
from .ties import Ranges

PATCH = Patch(
    fault="`torch_tensorrt.compile` fails on `forward(*args, **kwargs)`, on a Python bool or int "
    "that steers the model, and on ranges over which an operator would pick several kernels or "
    "layouts. It takes the same axis of all unnamed inputs for one size, and its result takes "
    "positional arguments in the order of `kwarg_inputs`.",
    fix="Matches ranges to tensors rather than names, fixes such a value, drops the guards that "
    "only pick a kernel or a layout, ties sizes only where the model does, and keeps the order "
    "of `forward`.",
    symptoms=(
        "Detected mismatch between the structure of `inputs` and `dynamic_shapes`",
        "Could not guard on data-dependent expression Eq(u0, 1)",
        "Constraints violated",
        "for the same symbolic dimension",
    ),
)

Inner = Callable[..., Any]


class _Given:
    """The caller's inputs, before stock makes a tensor of each Python value."""

    def __init__(self, call: Mapping[str, Any]) -> None:
        self.inputs = inputs_of(call)
        self.has_values = any(map(_is_value, tree_leaves(self.inputs)))
        self.are_fixed = False

    def restored(self, examples: Any) -> Any:
        compilation.note(__name__)
        self.are_fixed = True
        return tree_map(
            lambda given, made: given if _is_value(given) else made, self.inputs, examples
        )


class _FixedValues(PreHook):
    """A forward pre-hook. Stock drops the guards that would refuse another value."""

    def __init__(self, given: _Given) -> None:
        args, kwargs = given.inputs
        leaves = tree_flatten_with_path((dict(enumerate(args)), kwargs))[0]
        self._values: list[Any] = [(path[1:], leaf) for path, leaf in leaves if _is_value(leaf)]

    def __call__(self, module: Any, args: Any, kwargs: Any) -> None:
        passed = dict(enumerate(args)) | kwargs
        for path, value in self._values:
            if path[0].key in passed and (found := key_get(passed, path)) != value:
                raise ValueError(f"input{keystr(path)} was compiled as {value!r}, but is {found!r}")


class _OnlyByKeyword(PreHook):
    """A forward pre-hook, for where `forward` has a parameter before it that was left out."""

    def __init__(self, place: int, name: str) -> None:
        self._place, self._name = place, name

    def __call__(self, module: Any, args: Any) -> None:
        if len(args) > self._place and not torch.compiler.is_exporting():
            raise TypeError(
                f"positional argument {self._place + 1} of the model's forward was not compiled. "
                f"Pass {self._name!r} and those after it by keyword"
            )


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, (bool, int, float))


def _compile(proceed: Proceed, call: Arguments) -> Any:
    order = _in_forwards_order(call)
    given = _Given(call)
    with compilation.holding(given):
        compiled = proceed(call)
    if given.are_fixed:
        compiled.register_forward_pre_hook(_FixedValues(given), with_kwargs=True)
    if order and isinstance(compiled, torch.fx.GraphModule):
        compiled.register_forward_pre_hook(order, prepend=True)
    return compiled


def _in_forwards_order(call: dict[str, Any]) -> _OnlyByKeyword | None:
    """The compiled module takes the keywords by position too, in the order that they have here."""
    args, named = inputs_of(call)
    if (
        not named
        or not isinstance(call["module"], torch.nn.Module)
        or is_torchscript(call["module"])
    ):
        return None
    names = list(inspect.signature(call["module"].forward).parameters)
    ordered = [name for name in names if name in named]
    ordered += [name for name in named if name not in names]
    compilation.note(__name__, ordered != list(named))
    call["kwarg_inputs"] = {name: named[name] for name in ordered}
    for place, name in enumerate(ordered, len(args)):
        if name in names and names[place : place + 1] != [name]:
            return _OnlyByKeyword(place, name)
    return None


def _note_positions(inner: Inner, module: Any, inputs: Any, *args: Any) -> Any:
    """The stock result is by name, and so lacks what goes into `*args`."""
    by_place = {n: upstream.hook("input_dims")(spec, *args) for n, spec in enumerate(inputs)}
    return inner(module, inputs, *args) | by_place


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


def _distinct(examples: Any) -> Any:
    """Export would take one tensor in two places for one input."""
    seen: set[int] = set()

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        return tensor.clone() if repeated else tensor

    return tree_map_only(torch.Tensor, fresh, examples)


def _export(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any, **options: Any) -> Any:
    args, kwargs = _distinct((args, kwargs))
    parameters = inspect.signature(module.forward).parameters.values()
    compilation.note(__name__, any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters))
    module = _with_named_arguments(module, args, kwargs)
    ranges: dict[int, Any] = {}
    for key, value in (*enumerate(args), *kwargs.items()):
        if dynamic_shapes.get(key):
            tree_map(lambda leaf, dims: ranges.update({id(leaf): dims}), value, dynamic_shapes[key])

    def export(args: Any, kwargs: Any) -> Any:
        def attempt(chosen: Ranges) -> Any:
            dims = tree_map(lambda leaf: chosen.get(id(leaf)) or None, (args, kwargs))
            shapes = dict(inspect.signature(module.forward).bind(*dims[0], **dims[1]).arguments)
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, **options)

        return export_over(attempt, tree_leaves((args, kwargs)), ranges, options.get("strict"))

    given = compilation.held(_Given)
    try:
        return export(args, kwargs)
    except Exception:
        if given is None or not given.has_values:
            raise
    return export(*given.restored((args, kwargs)))


def install(edits: Edits) -> None:
    for name in ("export_error", *LAYING_OUT):
        upstream.hook(name)
    enter(edits, ["compile"], _compile)
    edits.intercept(upstream.hook("argument_dims"), _note_positions)
    edits.set(upstream.hook("tracer"), "export", _export)


def cases() -> list[Case]:
    return [
        Case(
            "forward(*args)", lambda x, y: x * y, [(torch.randn(3), torch.randn(3))], frontend="top"
        )
    ]
