"""Refuses an input that the model was not compiled for, before anything has run or been written."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.fx import Graph, GraphModule

from trt_patches.fx.expressions import Served
from trt_patches.fx.marks import DECIDED, LOADED, REGION, SPANS
from trt_patches.fx.nodes import expression_bounds, is_dynamic
from trt_patches.fx.size_checks import ASSERT, assert_sizes
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.hooks import PreHook, SharedHook
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter
from trt_patches.reference.sizes import spans_of
from trt_patches.upstream.calls import has_several_profiles
from trt_patches.upstream.copying import after_each_copy, before_each_pickle, hook_copier
from trt_patches.upstream.pytorch import (
    argument_layouts,
    expression_of,
    is_being_traced,
    value_range,
)

PATCH = Patch(
    fault="A size outside its range, or a wrong type or device, gets an error about some inner "
    "engine, perhaps after a cache has been written, or just garbage. Further items in a list "
    "or a dict are ignored, as is another value for an argument that was exported as a constant.",
    fix="Checks each call first, and names the input and its range. A copy does so too, and "
    "a pickle asserts its sizes, lengths and constants.",
    symptoms=("Dtype mismatch for input", "does not satisfy any optimization profiles"),
)

Inner = Callable[..., Any]
Spans = dict[Any, tuple[float, float]]  # by symbol
_ABSENT = object()  # stands for what was not passed, or cannot be taken apart
_REMEMBERED = 1024  # combinations of shapes that were found good


class _Profiles(Spans):
    """The range of each size, as the engines' profiles have it."""


@dataclass(frozen=True)
class _Expected:
    name: str
    shape: tuple[Any, ...]  # numbers and expressions
    dtype: torch.dtype
    device: str


@dataclass(frozen=True)
class _Constant:
    name: str
    value: Any


class _InputCheck(PreHook):
    """A forward pre-hook. `expected` has an entry for each leaf of the inputs, or None."""

    def __init__(
        self, names: Sequence[str], layouts: Sequence[Any], expected: Sequence[Any], spans: Spans
    ) -> None:
        self._names, self._layouts = names, layouts
        self._expected, self._spans = expected, spans
        self._constants = [(n, e) for n, e in enumerate(expected) if isinstance(e, _Constant)]
        self._check = functools.lru_cache(_REMEMBERED)(self._check_anew)

    def __call__(self, module: Any, args: Any, kwargs: Any) -> None:
        if is_being_traced() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return
        values = [*args, *[kwargs.get(name, _ABSENT) for name in self._names[len(args) :]]]
        leaves: list[Any] = []
        for name, layout, value in zip(self._names, self._layouts, values, strict=False):
            leaves += [value] if layout.is_leaf() else _leaves(name, layout, value)
        for place, constant in self._constants:
            if not _is_same(leaf := leaves[place], constant.value):
                raise ValueError(
                    f"input {constant.name!r} was compiled as {constant.value!r}, but is {leaf!r}"
                )
        self._check(
            *[
                (t.shape, t.dtype, t.device) if isinstance(t, torch.Tensor) else t is None
                for t in leaves
            ]
        )

    def _check_anew(self, *given: Any) -> None:
        """For what is no tensor, `given` says whether it is None."""
        pairs = [
            (e, g) for e, g in zip(self._expected, given, strict=True) if isinstance(e, _Expected)
        ]
        for expected in (e for e, g in pairs if g is True):
            raise self._error(expected, "is None")
        pairs = [(e, g) for e, g in pairs if g]
        known: dict[Any, tuple[int, str]] = {}  # by symbol: its value, and where that was seen
        for expected, (shape, dtype, device) in pairs:
            self._check_kind(expected, shape, dtype, device)
            for axis, (size, n) in enumerate(zip(expected.shape, shape, strict=True)):
                if isinstance(size, sympy.Symbol):
                    known.setdefault(size, (n, f"axis {axis} of {expected.name!r}"))
        for expected, (shape, _, _) in pairs:
            for axis, (size, n) in enumerate(zip(expected.shape, shape, strict=True)):
                if demand := self._unmet(size, n, known):
                    raise self._error(
                        expected, f"has shape {list(shape)}: axis {axis} must be {demand}"
                    )

    def _check_kind(self, expected: _Expected, shape: Any, dtype: Any, device: Any) -> None:
        truncated = (expected.dtype, dtype) == (torch.float64, torch.float32)
        if dtype != expected.dtype and not truncated:
            raise self._error(expected, f"is {dtype}")
        if len(shape) != len(expected.shape):
            raise self._error(expected, f"has shape {list(shape)}")
        if shape and device.type not in (expected.device, "cuda"):  # a scalar may be anywhere
            raise self._error(expected, f"is on {device}")

    def _unmet(self, size: Any, n: int, known: dict[Any, tuple[int, str]]) -> str | None:
        if isinstance(size, int):
            return None if n == size else str(size)
        low, high = self._span(size)
        if not low <= n <= high:
            return f"from {low} to {high}" if high < math.inf else f"at least {low}"
        if size.free_symbols <= known.keys():
            value = size.xreplace({symbol: known[symbol][0] for symbol in size.free_symbols})
            places = " and ".join(known[symbol][1] for symbol in size.free_symbols)
            return None if n == value else f"{value}, to go with {places}"
        return None if sympy.solve(size - n) else f"of the form {size}"

    def _span(self, size: Any) -> tuple[float, float]:
        ranges = {symbol: value_range(*self._spans[symbol]) for symbol in size.free_symbols}
        return expression_bounds(size, ranges)

    def _error(self, expected: _Expected, problem: str) -> ValueError:
        return ValueError(
            f"input {expected.name!r} {problem}. It was compiled for {expected.dtype} of shape "
            f"{self._shape(expected)} on {expected.device}"
        )

    def _shape(self, expected: _Expected) -> str:
        sizes = (
            n if isinstance(n, int) else "{}..{}".format(*self._span(n)) for n in expected.shape
        )
        return f"[{', '.join(map(str, sizes))}]"

    def lengths(self) -> dict[str, int]:
        """Of each list and dict among the arguments, by the expression that picks it."""
        return dict(itertools.chain(*map(_lengths, self._names, self._layouts)))

    def served(self) -> Served:
        """The same demands of the sizes, as expressions."""
        tensors = {p: e for p, e in enumerate(self._expected) if isinstance(e, _Expected)}
        sizes = {(p, axis): n for p, e in tensors.items() for axis, n in enumerate(e.shape)}
        symbols, known, conditions = {at: sympy.Dummy() for at in sizes}, {}, []
        for at, size in sizes.items():
            shift, rest = sympy.sympify(size).as_coeff_Add()
            factor, symbol = rest.as_coeff_Mul()
            if symbol.is_Symbol and symbol not in known:
                known[symbol] = sympy.Function("FloorDiv")(symbols[at] - shift, factor)
                low, high = self._span(size)
                conditions += [symbols[at] >= low, symbols[at] <= high]
        for at, size in sizes.items():
            if (size := sympy.sympify(size)).free_symbols <= known.keys():
                conditions.append(sympy.Eq(symbols[at], size.xreplace(known)))
        shapes = (f"{e.name} of shape {self._shape(e)}" for e in tensors.values())
        return Served(symbols, conditions, " with ".join(shapes))


class _Inheritance(SharedHook):
    """Gives a copy the hooks of all patches, such as the one that makes objects of outputs."""

    def __init__(self, module: GraphModule, check: _InputCheck, program: ExportedProgram) -> None:
        self._check, self._meta, specs = check, module.meta, program.graph_signature.input_specs
        self._arguments = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        self._give = hook_copier(module, lambda hook: isinstance(hook, PreHook))

    def __call__(self, copied: GraphModule) -> None:
        self._give(copied)
        self.watch(copied)

    def watch(self, module: GraphModule) -> None:
        after_each_copy(module, self)
        before_each_pickle(module, self._assert_inputs, self._check.lengths())

    def _assert_inputs(self, graph: Graph) -> None:
        """A pickle cannot hold hooks, so its code makes the checks of a saved program."""
        inputs = graph.find_nodes(op="placeholder")
        for served in (self._meta.get(REGION), self._check.served()):
            if served and served.conditions:
                assert_sizes(graph, inputs, served)
        for node, argument in zip(inputs, self._arguments, strict=True):
            if isinstance(argument, ConstantArgument) and (value := argument.value) == value:
                with graph.inserting_before(inputs[-1].next):
                    is_same = graph.call_function(operator.eq, (node, value))
                    graph.call_function(ASSERT, (is_same, f"{node.name} was compiled as {value!r}"))


def _leaves(name: str, layout: Any, value: Any) -> list[Any]:
    """A compiled module picks what its example had, and would not notice any further items."""
    if layout.is_leaf():
        return [value]
    with contextlib.suppress(ValueError):
        return list(layout.flatten_up_to(value))
    if not isinstance(value, (list, tuple, Mapping)):
        return [_ABSENT] * layout.num_leaves
    children, has_keys = layout.children(), layout.type is dict and isinstance(value, Mapping)
    if len(value) != len(children) or (has_keys and set(value) != set(layout.context)):
        given, compiled = (list(value), layout.context) if has_keys else (len(value), len(children))
        raise ValueError(
            f"input {name!r} has {'the keys' if has_keys else 'a length of'} {given}. It was "
            f"compiled for {compiled}"
        )
    if isinstance(value, Mapping) and not has_keys:
        return [_ABSENT] * layout.num_leaves
    items = [value[key] for key in layout.context] if has_keys else value
    return [
        x for child, item in zip(children, items, strict=True) for x in _leaves(name, child, item)
    ]


def _lengths(name: str, layout: Any) -> Iterator[tuple[str, int]]:
    if layout.type in (list, tuple, dict):
        yield name, len(children := layout.children())
        keys = layout.context if layout.type is dict else range(len(children))
        for key, child in zip(keys, children, strict=True):
            if type(key) in (int, str):  # which can be written in code
                yield from _lengths(f"{name}[{key!r}]", child)


def _is_same(given: Any, constant: Any) -> bool:
    if isinstance(given, torch.Tensor) and (constant is None or given.numel() != 1):
        return False
    return given is _ABSENT or bool(given == constant or (given != given and constant != constant))


def _expectations(program: ExportedProgram) -> list[_Expected | _Constant | None]:
    """An input that no node reads counts too: its shape or type may have steered the trace."""
    nodes = program.graph.find_nodes(op="placeholder")
    found: list[_Expected | _Constant | None] = []
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind.name == "USER_INPUT":
            value = node.meta.get("val")
            if not isinstance(value, torch.Tensor):
                found.append(_constant(program, node.name, spec.arg))
                continue
            shape = tuple(expression_of(n) if is_dynamic(n) else int(n) for n in value.shape)
            found.append(_Expected(node.name, shape, value.dtype, value.device.type))
    return found


def _constant(program: ExportedProgram, name: str, argument: Any) -> _Constant | None:
    """A loaded program checks its own constants, and `tracing` the numbers that it has fixed."""
    if not isinstance(argument, ConstantArgument) or hasattr(program, LOADED):
        return None
    is_checked = DECIDED in program.graph_module.meta and isinstance(argument.value, (int, float))
    return None if is_checked else _Constant(name, argument.value)


def _spans(program: ExportedProgram, profiles: Spans) -> Spans:
    """Export takes 2 for the least of any size, and an engine ends where its profile does."""
    spans = {}
    for symbol in filter(lambda key: key.is_Symbol, program.range_constraints):
        low, high = expression_bounds(symbol, program.range_constraints)
        least, most = profiles.get(symbol, (0, 2**62))
        spans[symbol] = max(1 if low == 2 else low, least), min(high, most)
    return spans


def _compile(proceed: Proceed, call: Arguments) -> Any:
    program, profiles = call["exported_program"], _Profiles()
    with compilation.holding(profiles):
        compiled = proceed(call)
    _check_inputs(compiled, program, {} if has_several_profiles(call) else profiles)
    return compiled


def _load(inner: Inner, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
    module = inner(program, *args, **kwargs)
    if LOADED in module.meta:
        _check_inputs(module, program, dict(spans_of(program.range_constraints)))
    return module


def _check_inputs(module: Any, program: ExportedProgram, profiles: Spans) -> None:
    layouts = argument_layouts(program.call_spec.in_spec)
    names = list(inspect.signature(module.forward).parameters)
    if isinstance(module, GraphModule) and len(names) == len(layouts):
        spans = module.meta[SPANS] = _spans(program, profiles)
        check = _InputCheck(names, layouts, _expectations(program), spans)
        module.register_forward_pre_hook(check, with_kwargs=True, prepend=True)
        _Inheritance(module, check, program).watch(module)


def _note_profile(inner: Inner, size: Any, *args: Any, **kwargs: Any) -> Any:
    span = inner(size, *args, **kwargs)
    profiles = compilation.held(_Profiles)
    if profiles is not None and is_dynamic(size) and span.get("max") is not None:
        profiles.setdefault(expression_of(size), (span["min"], span["max"]))
    return span


def install(edits: Edits) -> None:
    enter(edits, ["dynamo.compile"], _compile)
    around(edits, "program_module", _load)
    around(edits, "size_range", _note_profile)


def _names_the_range(case: Case, compile: Compile) -> str | None:
    compiled, [x] = compile(case), case.samples[0]
    try:
        compiled(x.repeat(2, 1))
    except Exception as error:
        return None if "from 1 to 8" in str(error) else "the error names no range"
    return "nothing was raised"


def cases() -> list[Case]:
    return [
        Case("a size beyond its range", torch.sin, rows()[:1], length(8), inspect=_names_the_range)
    ]
