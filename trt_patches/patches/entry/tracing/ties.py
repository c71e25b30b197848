"""Which sizes are one. Stock names those of an unnamed `Input` by their axis alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim

from trt_patches.fx.nodes import is_dynamic
from trt_patches.upstream.pytorch import assumptions_of, expression_of

Ranges = dict[int, Any]  # for the id of a tensor, its dims by axis
Attempt = Callable[[Ranges], Any]
Axis = tuple[int, int]  # the id of a tensor, and one of its axes


def candidates(attempt: Attempt, leaves: Sequence[Any], ranges: Ranges) -> Iterator[Ranges]:
    """Sizes that were declared alike: tied where the model ties them, then tied in any case."""
    alike: dict[Axis, Hashable] = {
        (id(leaf), axis): (axis, dim.min, dim.max, leaf.shape[axis])
        for leaf in leaves
        for axis, dim in (ranges.get(id(leaf)) or {}).items()
        if dim.__name__ == f"_{axis}"
    }
    if len(set(alike.values())) < len(alike):
        related = _related(attempt, leaves, ranges, alike)
        if len(set(related.values())) > len(set(alike.values())):
            yield _named(ranges, related)
    yield _named(ranges, alike)


def _named(ranges: Ranges, groups: Mapping[Axis, Hashable]) -> Ranges:
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups.values()))}
    return _with_dims(
        ranges, groups, lambda at, **ends: Dim(f"axis{at[1]}_{numbers[groups[at]]}", **ends)
    )


def _with_dims(ranges: Ranges, axes: Mapping[Axis, Any], make: Callable[..., Any]) -> Ranges:
    changed = {key: dict(dims or {}) for key, dims in ranges.items()}
    for key, axis in axes:
        dim = ranges[key][axis]
        changed[key][axis] = make((key, axis), min=dim.min, max=dim.max)
    return changed


def _related(
    attempt: Attempt, leaves: Sequence[Any], ranges: Ranges, alike: Mapping[Axis, Hashable]
) -> Mapping[Axis, Hashable]:
    """Splits the groups of `alike` by what an export with free sizes has to assume of them."""
    try:
        program = attempt(_with_dims(ranges, alike, lambda at, **ends: Dim.DYNAMIC(**ends)))
    except Exception:  # the next export says why
        return alike
    specs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    values = [node.meta.get("val") for node, spec in specs if spec.kind.name == "USER_INPUT"]
    traced: dict[int, torch.Tensor] = dict(zip(map(id, leaves), values, strict=True))
    sizes = {(key, axis): traced[key].shape[axis] for key, axis in alike}
    if not all(map(is_dynamic, sizes.values())):
        return alike
    compared = [
        set(fact.free_symbols)
        for fact in assumptions_of(sizes[next(iter(sizes))])
        if _is_linear(fact)
    ]
    groups: dict[Axis, Hashable] = {at: at for at in alike}
    for a, b in itertools.combinations(alike, 2):
        symbols = expression_of(sizes[a]).free_symbols | expression_of(sizes[b]).free_symbols
        if alike[a] == alike[b] and (len(symbols) == 1 or symbols in compared):
            groups = {
                at: groups[a] if group == groups[b] else group for at, group in groups.items()
            }
    return groups


def _is_linear(fact: Any) -> bool:
    """Sizes that only multiply, as in a stride, are not compared."""
    terms = (fact.lhs - fact.rhs).as_coefficients_dict() if isinstance(fact, sympy.Rel) else [fact]
    return all(term.is_Atom for term in terms)
