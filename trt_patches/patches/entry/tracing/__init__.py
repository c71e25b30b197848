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
from trt_patches.patching.hooks import SharedHook
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter
from trt_patches.upstream.calls import inputs_of, is_torchscript
from trt_patches.upstream.pytorch import (
    key_get,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_unflatten,
)

from . import decisions, fixing, own_exports, rounding, state, static_shapes
from .dispatch import Parts, joined, written_buffers
from .exporter import Exporter, explain
from .guards import LAYING_OUT
from .part import Part
from .parts import Plan, plan
from .regions import Box

PATCH = Patch(
    fault="`torch_tensorrt.compile` fails on `forward(*args, **kwargs)`, on a Python bool or int "
    "that steers the model, and on ranges over which an operator would pick several kernels or "
    "layouts. It takes the same axis of all unnamed inputs for one size, and its result takes "
    "positional arguments in the order of `kwarg_inputs`. A program that was exported with "
    "`Dim.AUTO` or `Dim.DYNAMIC` is silently wrong at sizes where its model takes another path. "
    "Export drops what `forward` assigns to a submodule's buffer, to `.data` or to an attribute.",
    fix="Matches ranges to tensors rather than names, compiles such a value as a constant, decides "
    "each guard over the range, keeps `len(x)` dynamic, requires two sizes to be equal only if the "
    "model relates them, and keeps the order of `forward`. Such a program refuses those sizes. "
    "Assignments to buffers and `.data` are kept, and other state that matters raises an error.",
    symptoms=(
        "Detected mismatch between the structure of `inputs` and `dynamic_shapes`",
        "Could not guard on data-dependent expression Eq(u0, 1)",
        "Constraints violated",
        "for the same symbolic dimension",
    ),
)

Inner = Callable[..., Any]


class _Job:
    """One call of `torch_tensorrt.compile`, which may compile several parts of the ranges."""

    def __init__(self, call: Mapping[str, Any], static: Any) -> None:
        self.listed = static_shapes.requested(call, static)
        self.inputs = inputs_of(call)  # before stock makes a tensor of each Python value
        self.has_values = any(map(_is_value, tree_leaves(self.inputs)))
        self.are_fixed = False
        self.assignments: Any = None
        self.plan: Plan | None = None
        self.static_parts: list[Part] = []
        self.own_options: dict[int, Mapping[str, Any]] = {}  # with which each part was compiled
        self.number = 0  # of the part that is compiled next
        self.is_lowered = False  # of the part that is being compiled

    @property
    def model(self) -> Any:
        return self.assignments.model

    @property
    def part(self) -> Part:
        assert self.plan is not None
        return self.plan.parts[self.number]

    def options_of(self, part: Part) -> Mapping[str, Any]:
        """A path of the model may have just the sizes of a listed call, and then serves it."""
        pairs = zip(self.listed, self.static_parts, strict=True)
        return next((listed.options for listed, static in pairs if static.box == part.box), {})

    def restored(self, examples: Any) -> Any:
        compilation.note(__name__)
        self.are_fixed = True
        return tree_map(
            lambda given, made: given if _is_value(given) else made, self.inputs, examples
        )


class _FixedValues(SharedHook):
    """A forward pre-hook. Stock drops the guards that would refuse another value."""

    def __init__(self, job: _Job) -> None:
        args, kwargs = job.inputs
        leaves = tree_flatten_with_path((dict(enumerate(args)), kwargs))[0]
        self._values: list[Any] = [(path[1:], leaf) for path, leaf in leaves if _is_value(leaf)]

    def __call__(self, module: Any, args: Any, kwargs: Any) -> None:
        passed = dict(enumerate(args)) | kwargs
        for path, value in self._values:
            if path[0].key in passed and (found := key_get(passed, path)) != value:
                raise ValueError(f"input{keystr(path)} was compiled as {value!r}, but is {found!r}")


class _OnlyByKeyword(SharedHook):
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
    static, order = call.pop("static_shapes", None), _in_forwards_order(call)
    with compilation.holding(job := _Job(call, static)), rounding.to_multiples():
        compiled = proceed(call)
        if job.plan:
            modules = _with_other_parts(compiled, job, job.plan, lambda: proceed(call))
            if len(modules) > 1 or job.plan.has_rest:
                state.check_parts(job.assignments)
            if not job.plan.is_whole:
                may_refit = not call.get("immutable_weights", True)
                compiled = joined(job.plan, modules, job.model, may_refit)
    if job.are_fixed:
        compiled.register_forward_pre_hook(_FixedValues(job), with_kwargs=True)
    if order and isinstance(compiled, (torch.fx.GraphModule, Parts)):
        compiled.register_forward_pre_hook(order, prepend=True)
    return compiled


def _with_other_parts(first: Any, job: _Job, plan: Plan, compile: Inner) -> list[Any]:
    """A module for each part. Compiling one can add another to the plan."""

    def compile_part(number: int) -> Any:
        job.number, job.is_lowered = number, False
        return compile()

    modules, parts = [first], plan.parts
    while len(modules) < len(parts):
        modules.append(compile_part(len(modules)))
    for number, part in enumerate(parts):
        if job.options_of(part) != job.own_options.get(number, {}):  # since it has been narrowed
            modules[number] = compile_part(number)
    for part in job.static_parts:
        if all(part.box != other.box for other in parts):
            parts.append(part)
            plan.is_whole, plan.listed = False, plan.listed + 1
            modules.append(compile_part(len(modules)))
    if len(modules) > 1:
        written = [set(written_buffers([module], job.model)) for module in modules]
        state = set().union(*written)
        for number, part in enumerate(parts):
            if (frozen := state - written[number]) and part.keep_as_state(frozen):
                modules[number] = compile_part(number)
    for module, part in zip(modules, parts, strict=True):
        if part.objects:
            module.register_forward_hook(part.objects)
    return modules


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


class _Positions(dict[int, Any]):
    """The dims of each positional argument. Stock has them by name, and so lacks `*args`."""


def _trace(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    with compilation.holding(_Positions()):
        return inner(*args, **kwargs)


def _note_positions(inner: Inner, module: Any, inputs: Any, *args: Any) -> Any:
    inputs = inputs or ()  # 2.11 makes None of an empty list
    if (positions := compilation.held(_Positions)) is not None:
        positions.update(enumerate(upstream.hook("input_dims")(spec, *args) for spec in inputs))
    return inner(module, inputs, *args)


def _export(module: Any, args: Any, kwargs: Any, dynamic_shapes: Any, **options: Any) -> Any:
    job = compilation.held(_Job)
    if job and job.plan:  # the parts are exported together, before a compile can offload weights
        return job.part.program

    def planned(module: Any) -> tuple[Exporter, Plan]:
        exporter = Exporter(module, args, kwargs, options)
        ranges = exporter.ranges(dynamic_shapes | compilation.held(_Positions))
        return exporter, plan(exporter, ranges)

    try:
        exporter, found = planned(module)
    except Exception as error:
        if job is None or not job.has_values:
            explain(error)
            raise
        args, kwargs = job.restored((args, kwargs))
        exporter, found = planned(module)
    if (ready := state.after_setting_up(exporter, found)) is not None:
        again = planned(ready)
        # If it still writes, the calls have advanced real state.
        if not again[0].assignments.written and state.reads_inputs_alike(found, again[1]):
            compilation.note(__name__)
            exporter, found = again
    state.check(exporter, found)
    if job:
        job.plan, job.assignments = found, exporter.assignments
        job.static_parts = [found.static_part(listed.sizes) for listed in job.listed]
    elif not found.is_whole:
        raise ValueError(
            "the model takes several paths over these ranges, so one program cannot have them "
            "all: pass the module itself to torch_tensorrt.compile, or narrow the ranges"
        )
    return found.parts[0].program


def _convert(proceed: Proceed, call: Arguments) -> Any:
    own_exports.refuse_lost_state(call["exported_program"])
    return proceed(call)


def _compile_part(proceed: Proceed, call: Arguments) -> Any:
    own_exports.refuse_lost_state(call["exported_program"])
    job = compilation.held(_Job)
    if job is None or job.plan is None or call["exported_program"] is not job.part.program:
        return decisions.compile_program(proceed, call)
    box, axes = job.part.box, job.part.region.axes
    if not job.plan.is_whole:
        job.part.narrow()
    given = tree_leaves(job.inputs)
    usual = {
        (place, axis): min(max(given[place].shape["opt_shape"][axis], low), high)
        for (place, axis), (low, high) in box.items()
    }
    is_served = job.part.region.holds(usual)  # or else TensorRT may refuse the profile
    sizes = {axes[at]: size for at, size in usual.items() if is_served or size == 1}
    own = job.own_options[job.number] = job.options_of(job.part)
    with compilation.during(usual_sizes=sizes), fixing.recorded():
        compiled = proceed({**call, **own})
    job.plan.heed_narrowing(job.part)  # by a validator or a converter
    return compiled


def _partition(inner: Inner, gm: Any, specs: Any, *args: Any, **kwargs: Any) -> Any:
    """The graph is lowered by now. Stock holds the `Input` ranges against those of the program."""
    job, fixed = compilation.held(_Job), fixing.finish()
    if job and job.plan and not job.is_lowered:  # a partition may be split again later
        job.is_lowered = True
        job.plan.heed_narrowing(job.part, fixed)
        if job.part.refuses_zero or not job.plan.is_whole:
            leaves, layout = tree_flatten(specs)
            specs = tree_unflatten(
                [_narrowed(x, n, job.part.box) for n, x in enumerate(leaves)], layout
            )
    return inner(gm, specs, *args, **kwargs)


def _narrowed(spec: Any, place: int, box: Box) -> Any:
    if not any(at[0] == place for at in box):
        return spec
    usual = spec.shape["opt_shape"]
    low, high = zip(*(box.get((place, axis), (n, n)) for axis, n in enumerate(usual)), strict=True)
    usual = tuple(map(min, map(max, usual, low), high))
    spec = copy.copy(spec)
    spec.shape = {"min_shape": low, "opt_shape": usual, "max_shape": high}
    return spec


def install(edits: Edits) -> None:
    for name in ("prove_guards", *fixing.HOOKS, *LAYING_OUT):
        upstream.hook(name)
    enter(edits, ["compile"], _compile)
    enter(edits, ["dynamo.compile"], _compile_part)
    enter(edits, ["dynamo.convert", "dynamo.cross_compile"], _convert)
    edits.intercept(upstream.hook("export_program"), own_exports.export)
    around(edits, "compile_module", _partition)
    edits.intercept(upstream.hook("tracer").trace, _trace)
    edits.intercept(upstream.hook("argument_dims"), _note_positions)
    edits.set(upstream.hook("tracer"), "export", _export)


def cases() -> list[Case]:
    return [
        Case(
            "forward(*args)", lambda x, y: x * y, [(torch.randn(3), torch.randn(3))], frontend="top"
        )
    ]
