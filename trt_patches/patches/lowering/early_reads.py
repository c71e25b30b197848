"""Keeps the epilogue of a product from reading what the kernel before it is still writing.

On Hopper, TensorRT-RTX starts a convolution or a matrix product before the kernel in front of it
has finished. Its fused pointwise work does not wait for that kernel, and so reads stale values if
that kernel's result is one of its operands. No product's kernel can hold a selection, so one that
changes nothing puts another kernel in between, which does wait. Engines are portable, so this does
not depend on the GPU that builds them.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from trt_patches import upstream
from trt_patches.fx.barriers import behind_a_selection
from trt_patches.fx.epilogues import behind, is_a_product
from trt_patches.fx.families import (
    ATTENTION,
    SPLITS,
    VIEWS,
    VIEWS_AND_CASTS,
    joins_an_epilogue,
    packets,
)
from trt_patches.fx.nodes import (
    factors_of,
    maker_of,
    makes_floats,
    packet_of,
    value_of,
)
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes
from trt_patches.upstream.partitioning import is_named_for_pytorch
from trt_patches.upstream.pytorch import tree_leaves, tree_map

PATCH = Patch(
    fault="Where the results of two convolutions or linear layers are combined, as in a ResNet's "
    "shortcut, one kernel can read the other's result before it is written. Some calls are then "
    "wrong, and others are right.",
    fix="Puts a kernel between the two.",
)

aten = torch.ops.aten
_WITHOUT_A_KERNEL = VIEWS | SPLITS | {aten.cat}
_LINEAR = packets("linear mm addmm")
_GATES = packets("mul neg sigmoid silu gelu") | VIEWS_AND_CASTS


def _is_a_float_tensor(node: Node) -> bool:
    return isinstance(value_of(node), Tensor) and makes_floats(node)


def _is_pointwise(node: Node) -> bool:
    return joins_an_epilogue(node.target) and packet_of(node) is not aten.where


def _writers(operand: Node) -> set[Node]:
    """The products whose kernels may store this operand."""
    sources = behind(operand, lambda n: _is_pointwise(n) or packet_of(n) in _WITHOUT_A_KERNEL)
    return set(filter(is_a_product, sources))


def _hosts(operand: Node, join: Node) -> set[Node]:
    """The products whose kernels may compute the join, since nothing else needs the operand."""
    inside = {join}
    for node in sorted(behind(operand, _is_pointwise), reverse=True):
        if all(user in inside and _is_pointwise(user) for user in node.users if user.users):
            inside.add(node)
    settings = getattr(compilation.current().lowering, "settings", None)
    products = (node for node in inside if is_a_product(node) and packet_of(node) not in ATTENTION)
    return {node for node in products if not is_named_for_pytorch(node, settings)}


def _are_apart(first: Node, second: Node) -> bool:
    """Whether a third product reads the first one's result, and feeds the second."""
    waiting, seen = [(source, False) for source in second.all_input_nodes], set()
    while waiting:
        node, is_behind_another = step = waiting.pop()
        if node is first and is_behind_another:
            return True
        if node > first and step not in seen:
            seen.add(step)
            is_behind_another |= is_a_product(node)
            waiting += [(source, is_behind_another) for source in node.all_input_nodes]
    return False


def _is_a_gated_unit(join: Node) -> bool:
    """TensorRT computes both linear layers of a Llama's MLP as one, and gates in another kernel.

    It does not do that for every activation: a ReLU can join its layer first.
    """
    ends = behind(join, lambda node: packet_of(node) in _GATES)
    ends = {node for node in ends if packet_of(node) not in _GATES and _is_a_float_tensor(node)}
    if not ends or any(packet_of(node) not in _LINEAR for node in ends):
        return False
    inputs, weights = zip(*(map(maker_of, factors_of(node)) for node in ends), strict=True)
    return len(set(inputs)) == 1 and all(weight.op == "get_attr" for weight in weights)


def _joins(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if _is_pointwise(n) and len(n.all_input_nodes) > 1]


def _check(join: Node) -> Match | None:
    operands = list(filter(_is_a_float_tensor, join.all_input_nodes))
    for fused, other in itertools.permutations(operands, 2):
        if not (readers := _hosts(fused, join)):
            continue
        pairs = itertools.product(_writers(other) - readers, readers)
        if not all(itertools.starmap(_are_apart, pairs)) and not _is_a_gated_unit(join):
            # If either product could host the join, neither may, and it takes just one kernel.
            guarded = [other, fused] if _hosts(other, join) else [other]
            return Match(join.target, (join.args, join.kwargs), guarded)
    return None


def _behind_selections(op: Any, arguments: Any, guarded: list[Tensor]) -> Tensor:
    selected = {id(x): behind_a_selection(x) for x in guarded}
    args, kwargs = tree_map(lambda x: selected.get(id(x), x), arguments)
    result: Tensor = tree_leaves(op(*args, **kwargs))[0]
    return result


RULE = Rule(_joins, _check, _behind_selections, Purpose.GUARD)


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "only TensorRT-RTX is known to have the race"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


class _Shortcut(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.long = nn.Sequential(nn.Conv2d(64, 16, 1), nn.ReLU(), nn.Conv2d(16, 256, 1))
        self.short, self.last = nn.Conv2d(64, 256, 1), nn.Conv2d(256, 8, 1)

    def forward(self, x: Tensor) -> Any:
        return self.last((self.long(x) + self.short(x)).relu())


def _cannot_race(case: Case, compile: Compile) -> str | None:
    """The fault depends on timing, so this reads the graph."""
    nodes = lowered_nodes(case, compile)
    return "two kernels can race" if any(map(_check, _joins(nodes[0].graph))) else None


def cases() -> list[Case]:
    inspect = None if not_needed() else _cannot_race
    return [Case("a shortcut", _Shortcut(), [(torch.randn(3, 64, 24, 32),)], inspect=inspect)]
