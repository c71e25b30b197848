"""What a trace assumes of its sizes. PyTorch refuses any guard that it cannot prove."""

from __future__ import annotations

import functools
import math
import re
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from trt_patches import upstream
from trt_patches.fx.nodes import arguments, is_dynamic, nodes_of, packet_of, value_of
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream.pytorch import (
    assumptions_of,
    expression_of,
    shape_env_of,
    tree_leaves,
    user_inputs,
)

from . import fixing, stand_ins
from .exporter import Axis, Exporter, Ranges
from .objects import Objects
from .questions import answering

# Export keeps these whole, and an engine works their shapes out as PyTorch does, or refuses the
# sizes. Not so a slice, a squeeze or a split, whose guards say which shape results.
_WHOLE = re.compile(
    r"scaled_dot_product_attention|multi_head_attention_forward|conv(_transpose)?\dd|linear|matmul"
    r"|bmm|einsum|(batch|group|instance|layer|rms)_norm|reshape|view|(un)?flatten|contiguous"
    r"|(max|avg)_pool\dd|cat|stack|where|_*[ir]?(add|sub|mul|div|truediv)_*"
)
# The answers of these decide only strides.
LAYING_OUT = "elementwise_layout is_contiguous is_dense is_channels_last memory_format".split()
LAYING_OUT += ["copy_record"]


class _AnyKernelAndLayout(TorchFunctionMode):
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._size: Any = None  # any one of this trace
        self.suppresses, self.has_fixed_a_size, self._depth = True, False, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._size is None:
            tensors = (t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor))
            self._size = next((n for t in tensors for n in t.shape if is_dynamic(n)), None)
        if _WHOLE.fullmatch(name) and not ("pool" in name and _has_ceil_mode(name, args, kwargs)):
            return self.without_guards(stand_ins.call, func, name, args, kwargs)
        return stand_ins.call(func, name, args, kwargs)

    def without_guards(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._size is None or threading.get_ident() != self._thread or not self.suppresses:
            return function(*args, **kwargs)
        self._depth += 1
        try:
            with shape_env_of(self._size).suppress_guards():
                return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def fix_size(self, inner: Any, node: Any, *args: Any) -> Any:
        """An operator that reads a size as a number records a result that holds for no other."""
        is_hidden = self._depth and threading.get_ident() == self._thread
        self.has_fixed_a_size |= bool(is_hidden and node.expr.free_symbols)
        return inner(node, *args)


def _has_ceil_mode(name: str, args: Any, kwargs: Any) -> bool:
    return bool(kwargs.get("ceil_mode") or any(args[4 if "avg" in name else 5 :][:1]))


class Trace(NamedTuple):
    program: ExportedProgram
    guards: list[Any]  # where one is false, the program is wrong
    doubts: list[Any]  # PyTorch's own: where one is false, the program may be wrong
    choices: list[Any]  # the model's own: where one is false, it may take another path
    objects: Objects
    is_proven: bool  # whether PyTorch vouches for the whole ranges, but for sizes of 1
    with_reversed: Callable[[Collection[Any]], Trace]  # the trace with those choices reversed


def traced(
    exporter: Exporter, ranges: Ranges, sizes: Mapping[Axis, int], reversed_: Collection[Any] = ()
) -> Trace:
    """A trace with whatever guards it needs."""
    refusals = []

    def accept(inner: Any, *args: Any, **kwargs: Any) -> None:
        try:
            inner(*args, **kwargs)
        except Exception as error:  # PyTorch's solver can also crash as it looks for advice
            refusals.append(error)

    for at_once in (False, True):
        with Edits() as edits, answering(reversed_, at_once) as answers:
            edits.intercept(upstream.hook("prove_guards"), accept)
            try:
                program = exporter.export(ranges, sizes)
                break
            except TypeError as error:  # as for `is_causal=length > 1`
                if at_once or "SymBool" not in str(error):
                    raise
    compilation.note(__name__, refusals)
    guards = _kept_axes(program) + _whole_slices(program) + answers.numbers
    doubts: list[Any] = []
    shapes = (x.shape for x in value_of(user_inputs(program)) if isinstance(x, torch.Tensor))
    for size in [size for shape in shapes for size in shape if refusals and is_dynamic(size)][:1]:
        for fact in assumptions_of(size):
            (doubts if only_rules_out_one(fact) else guards).append(fact)
    again = functools.partial(traced, exporter, ranges, sizes)
    return Trace(program, guards, doubts, answers.choices, exporter.objects, not refusals, again)


def for_any_kernel(
    exporter: Exporter, ranges: Ranges, sizes: Mapping[Axis, int], reversed_: Collection[Any] = ()
) -> Trace:
    """The same without the guards that only pick a kernel or a layout, and with stand-ins.

    PyTorch also simplifies sizes by its guards, so this is the second choice.
    """
    with _AnyKernelAndLayout() as mode, Edits() as edits:
        edits.set(math, "sqrt", functools.partial(stand_ins.sqrt, math.sqrt))
        for name in LAYING_OUT:
            edits.intercept(upstream.hook(name), mode.without_guards)
        for name in fixing.HOOKS:
            edits.intercept(upstream.hook(name), mode.fix_size)
        trace = traced(exporter, ranges, sizes, reversed_)
        mode.suppresses = False
        trace = traced(exporter, ranges, sizes, reversed_) if mode.has_fixed_a_size else trace
    return trace._replace(with_reversed=functools.partial(for_any_kernel, exporter, ranges, sizes))


def only_rules_out_one(fact: Any) -> bool:
    """Broadcasting asks whether a size is 1, and strides ask through `max(1, size)`."""
    return isinstance(fact, sympy.Ne) and (1 in fact.args or "Max(1, " in str(fact))


def _kept_axes(program: ExportedProgram) -> list[Any]:
    """An engine has one rank, but `squeeze` drops a dynamic axis wherever its size is 1."""
    guards = []
    for node in nodes_of(program.graph_module):
        if packet_of(node) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
            shape, named = value_of(node.args[0]).shape, arguments(node).get("dim")
            axes = range(len(shape)) if named is None else tree_leaves(named) * bool(shape)
            guards += [sympy.Ne(expression_of(shape[n]), 1) for n in axes if is_dynamic(shape[n])]
    return guards


def _whole_slices(program: ExportedProgram) -> list[Any]:
    """Export takes every dynamic size to be at least 2, so it records 2 rows for `x[:2]`."""
    guards = []
    small = {symbol for symbol, span in program.range_constraints.items() if span.lower < 2}
    nodes = nodes_of(program.graph_module)
    for node in (node for node in nodes if node.target is torch.ops.aten.slice.Tensor):
        x, axis, start, end, step = arguments(node).values()
        size, recorded = value_of(x).shape[axis], value_of(node).shape[axis]
        has_fixed_bounds = is_dynamic(size) and node.all_input_nodes == [x]
        if has_fixed_bounds and (whole := expression_of(size)).free_symbols & small:
            span = sympy.Max(_clipped(end, whole, whole) - _clipped(start, 0, whole), 0)
            covered = step * (expression_of(recorded) if is_dynamic(recorded) else int(recorded))
            guards += [covered - step < span, span <= covered]
    return [guard for guard in guards if guard.free_symbols & small]


def _clipped(place: int | None, default: Any, size: Any) -> Any:
    if place is None or place == sys.maxsize:
        return default
    return sympy.Max(size + place, 0) if place < 0 else sympy.Min(place, size)
