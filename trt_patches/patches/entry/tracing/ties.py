"""Which sizes are one. Stock names those of an unnamed `Input` by their axis alone."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import sympy
from torch.export import Dim
from torch.fx import Graph

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import arguments, is_dynamic, known_equal, packet_of, value_of
from trt_patches.upstream.pytorch import assumptions_of, expression_of, user_inputs

from .agreement import failure_at
from .exporter import Axis, Exporter, Ranges

_INDEXED_WRITES = packets("index_add index_add_ index_copy index_copy_")


class Ties:
    """Sizes that were declared alike get one name where the model relates them."""

    def __init__(self, exporter: Exporter, ranges: Ranges, sizes: Mapping[Axis, int]) -> None:
        self._exporter, self._ranges, self._sizes = exporter, ranges, sizes

    def named(self, across: bool) -> Ranges:
        """Only sizes on the same axis are tried, unless `across` allows any two."""
        ranges, leaves = self._ranges, self._exporter.leaves
        alike = {
            at: (dim.min, dim.max, leaves[at[0]].shape[at[1]], None if across else at[1])
            for at, dim in ranges.items()
            if dim.__name__ == f"_{at[1]}"
        }
        groups = self._related(alike) if len(set(alike.values())) < len(alike) else alike
        firsts = {group: at for at, group in reversed([*groups.items()])}
        names = {at: "input{}_axis{}".format(*firsts[group]) for at, group in groups.items()}
        named = {at: Dim(names[at], min=ranges[at].min, max=ranges[at].max) for at in alike}
        return {**ranges, **named}

    @functools.cached_property
    def _free(self) -> tuple[dict[Axis, Any], list[Any]]:
        """The sizes of an export that ties none, and what it needs of them.

        Sizes that it has to fix are left out.
        """
        try:
            program = self._exporter.export(dict.fromkeys(self._ranges, Dim.AUTO), self._sizes)
        except Exception:  # the next export says why
            return {}, []
        inputs = value_of(user_inputs(program))
        sizes = {at: size for at in self._ranges if is_dynamic(size := inputs[at[0]].shape[at[1]])}
        facts = assumptions_of(next(iter(sizes.values()))) if sizes else []
        for a, b in _unchecked_equalities(program.graph):
            if is_dynamic(a) and is_dynamic(b):
                facts = [*facts, sympy.Eq(expression_of(a), expression_of(b), evaluate=False)]
            else:
                fixed = a if is_dynamic(a) else b
                sizes = {at: size for at, size in sizes.items() if not known_equal(size, fixed)}
        return sizes, facts

    def _related(self, alike: Mapping[Axis, Any]) -> Mapping[Axis, Hashable]:
        """Splits the groups of `alike` by what that export has to assume of them."""
        free, facts = self._free
        traced = {at: size for at, size in free.items() if at in alike}
        compared = [set(fact.free_symbols) for fact in facts if _is_linear(fact)]
        groups = {at: at if at in traced else (alike[at], at[1]) for at in alike}
        for a, b in itertools.combinations(traced, 2):
            symbols = expression_of(traced[a]).free_symbols | expression_of(traced[b]).free_symbols
            is_related = len(symbols) == 1 or (symbols in compared and a[1] == b[1])
            if alike[a] == alike[b] and is_related and (a[1] == b[1] or self._cannot_differ(b)):
                groups = {at: groups[a] if old == groups[b] else old for at, old in groups.items()}
        return groups

    def _cannot_differ(self, at: Axis) -> bool:
        """A model that asks whether a picture is square has a path for other pictures too."""
        dim, free = self._ranges[at], self._free[0]
        end = dim.max if self._sizes[at] < dim.max else max(dim.min, 2)
        moved = (
            other for other in free if other[1] == at[1] and known_equal(free[other], free[at])
        )
        return failure_at(self._exporter, {**self._sizes, **dict.fromkeys(moved, end)}) is not None


def _unchecked_equalities(graph: Graph) -> Iterator[tuple[Any, Any]]:
    """Export does not compare the source of an `index_add` with its target, as eager does."""
    for node in graph.nodes:
        if packet_of(node) in _INDEXED_WRITES:
            x, axis, _, source = value_of(list(arguments(node).values())[:4])
            pairs = enumerate(zip(x.shape, source.shape, strict=False))
            yield from (pair for n, pair in pairs if n != axis % x.dim() and is_dynamic(pair))


def _is_linear(fact: Any) -> bool:
    """Sizes that only multiply, as in a stride, are not compared."""
    terms = (fact.lhs - fact.rhs).as_coefficients_dict() if isinstance(fact, sympy.Rel) else [fact]
    return all(term.is_Atom for term in terms)
