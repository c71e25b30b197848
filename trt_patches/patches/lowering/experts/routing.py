"""Sorts tokens by the expert that each has chosen, and counts them, in the engine."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from trt_patches.conversion.limits import largest_volume
from trt_patches.fx.families import RESHAPES, VIEWS
from trt_patches.fx.nodes import (
    arguments,
    constant_of,
    is_dynamic,
    known_equal,
    packet_of,
    value_of,
)
from trt_patches.patching import compilation
from trt_patches.pipeline import Match, Purpose, Rule, calls_of
from trt_patches.upstream.pytorch import real_tensors, tree_leaves

aten = torch.ops.aten
_PICKERS = aten.topk.default, aten.max.dim, aten.argmax.default
_MOST_EXPERTS = 2048
_EXACT = torch.int64, torch.int32, torch.float32  # which hold the number of any expert
_MOST_PAIRS = 2**27  # of a token and an expert


def _source_of(ids: Node, views: frozenset[Any]) -> Node:
    """Looks through those views, and through casts that keep the number of any expert."""
    is_passed = packet_of(ids) in views | {aten._to_copy} and ids.target is not aten.view.dtype
    is_exact = is_passed and value_of(ids).dtype in _EXACT
    return _source_of(ids.all_input_nodes[0], views) if is_exact else ids


def _choices(node: Node) -> int | None:
    """The number of experts, if the node holds indices from a top-k, a maximum or a table."""
    node = _source_of(node, VIEWS)
    if node.target in (aten.cat.default, aten.where.self):
        parts = node.args[0] if node.target is aten.cat.default else node.args[1:]
        counts = [_choices(part) or 0 for part in tree_leaves(parts)]
        return max(counts) if all(counts) else None
    if node.target is aten.scalar_tensor.default and type(number := node.args[0]) is int:
        return number + 1 if number >= 0 else None
    if packet_of(node) in (aten.index, aten.index_select, aten.embedding):
        return _choices_in_a_table(node.all_input_nodes[0])
    is_an_index = node.target is operator.getitem and node.args[1] == 1
    picker = node.all_input_nodes[0] if is_an_index else node
    if picker.target not in _PICKERS or (axis := arguments(picker)["dim"]) is None:
        return None
    count = (value_of(picker.args[0]).shape or (1,))[axis]
    return None if is_dynamic(count) else int(count)


def _choices_in_a_table(node: Node) -> int | None:
    """A refit could put other numbers there."""
    if node.op != "get_attr" or not compilation.lowering().settings.immutable_weights:
        return None
    table = constant_of(node)
    with real_tensors():
        is_valid = table.dtype in (torch.int32, torch.int64) and table.numel() and table.min() >= 0
        return int(table.max()) + 1 if is_valid else None


def _is_affordable(ids: Node, experts: int) -> bool:
    return experts <= _MOST_EXPERTS and experts * largest_volume(value_of(ids).shape) <= _MOST_PAIRS


def _results_of_sorts(graph: Graph) -> list[Node]:
    return [user for node in calls_of({aten.sort})(graph) for user in node.users]


def _sort_by_expert(result: Node) -> Match | None:
    given = arguments(result.all_input_nodes[0])
    ids, experts = given["self"], _choices(given["self"])
    if not experts or value_of(ids).dim() != 1 or given["descending"]:
        return None
    return Match(ids, experts, result.args[1] == 0) if _is_affordable(ids, experts) else None


def _counting_sort(ids: Tensor, experts: int, gives_values: bool) -> Tensor:
    """The sorted ids, or else their places. Unlike TensorRT's top-k, it takes any length."""
    places = torch.arange(ids.shape[0], device=ids.device)
    chosen = (ids == torch.arange(experts, device=ids.device).unsqueeze(1)).int()
    counts = chosen.sum(1, keepdim=True, dtype=torch.int32)
    ends = counts.cumsum(0, dtype=torch.int32)
    if gives_values:
        return (ends <= places).sum(0).to(ids.dtype)
    new = ((ends - counts + chosen.cumsum(1, dtype=torch.int32) - 1) * chosen).sum(0)
    return places.index_put((new,), places)


def _histogram_of_integers(node: Node) -> Match | None:
    ids, bins, low, high = arguments(node).values()
    if ids.target is aten._to_copy.default and value_of(ids).dtype == torch.float32:
        ids = ids.args[0]  # on the CPU, `histc` takes only floats
    if value_of(ids).is_floating_point() or not all(type(n) is int for n in (bins, low, high)):
        return None
    is_small = -_MOST_EXPERTS <= low < high <= _MOST_EXPERTS and _is_affordable(ids, bins)
    return Match(ids, bins, low, high, value_of(node).dtype) if is_small else None


def _counted(ids: Tensor, bins: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
    ids = ids.reshape(-1).long()
    own = ((ids.clamp(low, high) - low) * bins // (high - low)).clamp(max=bins - 1)
    hits = (
        (own == torch.arange(bins, device=ids.device).unsqueeze(1)) & (ids >= low) & (ids <= high)
    )
    return hits.sum(1).to(dtype)


def _result_of(node: Node, op: Any, place: int) -> Node | None:
    """The call of that operator, if the node is that one of its results, perhaps reshaped."""
    node = _source_of(node, RESHAPES)
    is_picked = node.target is operator.getitem and node.args[1] == place
    return source if is_picked and packet_of(source := node.all_input_nodes[0]) is op else None


def experts_per_token(ends: Node, rows: Any) -> int:
    """The k of the top-k whose sorted choices those offsets count, or else 1.

    No token picks an expert twice, so no group has more than one in k of the rows.
    """
    counts = ends.all_input_nodes[0] if ends.target is aten.cumsum.default else None
    if counts is None or counts.target is not aten.histc.default:
        return 1
    ids, bins, low, high = arguments(counts).values()
    if sort := _result_of(ids, aten.sort, 0):
        ids = sort.args[0]
    picker, experts = _result_of(ids, aten.topk, 1), _choices(ids)
    if not (picker and experts and experts <= _MOST_EXPERTS):
        return 1
    picked = arguments(picker)["k"]
    is_one_in_each_bin = all(type(n) is int for n in (bins, low, high)) and 0 < high - low < bins
    has_every_row = known_equal(value_of(ids).numel(), rows)
    return picked if is_one_in_each_bin and has_every_row and type(picked) is int else 1


RULES = (
    Rule(_results_of_sorts, _sort_by_expert, _counting_sort, Purpose.SPEED),
    Rule(calls_of({aten.histc}), _histogram_of_integers, _counted, Purpose.SPEED),
)
