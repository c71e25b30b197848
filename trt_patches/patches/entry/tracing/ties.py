"""Which sizes are one. Stock names those of an unnamed `Input` by their axis alone."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from typing import Any

import sympy
from torch.export import Dim

from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.upstream.pytorch import assumptions_of, expression_of, user_inputs

from .exporter import Axis, Exporter, Ranges


def tied(exporter: Exporter, ranges: Ranges, sizes: Mapping[Axis, int], across: bool) -> Ranges:
    """Sizes that were declared alike get one name where the model relates them.

    Only those on the same axis are tried, unless `across` allows any two.
    """
    alike = {
        at: (dim.min, dim.max, exporter.leaves[at[0]].shape[at[1]], None if across else at[1])
        for at, dim in ranges.items()
        if dim.__name__ == f"_{at[1]}"
    }
    groups: Mapping[Axis, Hashable] = alike
    if len(set(alike.values())) < len(alike):
        groups = _related(exporter, ranges, sizes, alike)
    firsts = {group: at for at, group in reversed([*groups.items()])}
    names = {at: "input{}_axis{}".format(*firsts[group]) for at, group in groups.items()}
    return {
        **ranges,
        **{at: Dim(names[at], min=ranges[at].min, max=ranges[at].max) for at in alike},
    }


def _related(
    exporter: Exporter, ranges: Ranges, sizes: Mapping[Axis, int], alike: Mapping[Axis, Any]
) -> Mapping[Axis, Hashable]:
    """Splits the groups of `alike` by what an export with free sizes has to assume of them."""
    by_axis = {at: (group, at[1]) for at, group in alike.items()}
    try:
        program = exporter.export(dict.fromkeys(ranges, Dim.AUTO), sizes)
    except Exception:  # the next export says why
        return by_axis
    inputs = value_of(user_inputs(program))
    traced = {at: size for at in alike if is_dynamic(size := inputs[at[0]].shape[at[1]])}
    facts = assumptions_of(next(iter(traced.values()))) if traced else []
    compared = [set(fact.free_symbols) for fact in facts if _is_linear(fact)]
    # Of a size that the trace has fixed, nothing can be learned.
    groups: dict[Axis, Hashable] = {at: at if at in traced else by_axis[at] for at in alike}
    for a, b in itertools.combinations(traced, 2):
        symbols = expression_of(traced[a]).free_symbols | expression_of(traced[b]).free_symbols
        if alike[a] == alike[b] and (len(symbols) == 1 or (symbols in compared and a[1] == b[1])):
            groups = {at: groups[a] if old == groups[b] else old for at, old in groups.items()}
    return groups


def _is_linear(fact: Any) -> bool:
    """Sizes that only multiply, as in a stride, are not compared."""
    terms = (fact.lhs - fact.rhs).as_coefficients_dict() if isinstance(fact, sympy.Rel) else [fact]
    return all(term.is_Atom for term in terms)
