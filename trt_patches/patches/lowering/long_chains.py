"""Ends a fused kernel before the reads in it multiply beyond what TensorRT can build.

TensorRT's compiler spells out a value once for each index at which its kernel reads it. Where every
step of a chain reads the step before at several indices, the copies multiply. It fuses through
gathers, pads and reshapes, but a scatter always ends the kernel.
"""

from __future__ import annotations

import math
import operator
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from trt_patches.conversion import windows
from trt_patches.fx import families
from trt_patches.fx.barriers import behind_a_scatter
from trt_patches.fx.epilogues import is_a_linear_layer
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import (
    arguments,
    is_a_convolution,
    is_alike,
    is_dynamic,
    packet_of,
    value_of,
)
from trt_patches.patching import installed
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes
from trt_patches.upstream.pytorch import tree_leaves

PATCH = Patch(
    fault="The build never ends if each step of a long chain reads the one before in several "
    "places, as do Sinkhorn's normalization, a stencil, a loop of `index_add`, and pooling or "
    "resizing that TensorRT's own layers cannot do.",
    fix="Stores a result in memory every few steps.",
)

aten = torch.ops.aten
# Copies of one value in one kernel. A graph that passes the first number takes about a second to
# build, and is then cut wherever it passes the second.
_TOO_MANY, _ENOUGH = 2000, 100
_MOST_FILLS = 6  # TensorRT itself ends a kernel before it holds so many writes into parts
_WRITES = packets("index_put index_copy scatter_add")  # these may become a gather and a selection
_MOVES = families.PERMUTATIONS | families.SPLITS | families.GATHERS | families.JOINS
_MOVES |= families.MADE_OF_SLICES | _WRITES | packets("slice select unbind diagonal")
_SAME_INDEX = families.WHOLE_VIEWS - _MOVES | {torch.ops.prims.broadcast_in_dim}
_MAX_POOLS = packets("max_pool2d max_pool3d")
_POOLS = _MAX_POOLS | packets("avg_pool2d avg_pool3d")
_ADAPTIVE_POOLS = packets(
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d"
)
_TAPS = {  # of the input, that one element of the result blends
    **dict.fromkeys(packets("upsample_nearest1d upsample_nearest2d upsample_nearest3d"), 1),
    aten.upsample_linear1d: 2,
    aten.upsample_bilinear2d: 4,
    aten.upsample_trilinear3d: 8,
    aten.upsample_bicubic2d: 16,
}
_REDUCTIONS = families.SUMS | families.NORMS | packets("argmax argmin")
# Their converters read an operand twice, as a maximum does to look for a NaN.
_READ_TWICE = families.NORMS | _MAX_POOLS | packets("adaptive_max_pool2d adaptive_max_pool3d")
_READ_TWICE |= packets("amax amin max min argmax argmin var std glu linalg_cross scatter_add")


class _Copies(NamedTuple):
    """The copies of a value in the kernel that has the most of them."""

    kernel: int  # the place in the graph of that kernel's result
    routes: set[int]  # for each copy, a hash of the changes of index on the way to it
    fills: int = 0  # the most writes into a part of a tensor that one route passes


def _reduced_sizes(node: Node) -> list[int]:
    shape = value_of(node.args[0]).shape or [1]
    if packet_of(node) in families.MATRIX_PRODUCTS:
        return [shape[-1]]
    given = arguments(node)
    if "normalized_shape" in given:
        return list(shape[-len(given["normalized_shape"]) :])
    axes = given.get("dim")
    return [shape[axes]] if isinstance(axes, int) else [shape[a] for a in axes or range(len(shape))]


def _is_gathered(node: Node, has_convolutions: bool) -> bool:
    """Whether it pools or resizes by gathers, and not by TensorRT's layer, which ends a kernel."""
    if (packet := packet_of(node)) in _TAPS:
        return "scale_factors" in arguments(node) and not windows.suits_the_resize_layer(node)
    if packet in _ADAPTIVE_POOLS:
        return packet in _READ_TWICE or not windows.divides_evenly(node)
    if packet not in _POOLS:
        return False
    given = arguments(node)
    is_dilated = set(tree_leaves(given.get("dilation", 1))) != {1}
    is_special = is_dilated or given["ceil_mode"] or given.get("divisor_override")
    if is_special or (packet in _MAX_POOLS and not has_convolutions):
        return True
    return not windows.suits_the_pooling_layer(int(packet.__name__[-2]), node)


def _window(node: Node) -> list[int]:
    """The number of elements that a pooling reduces along each axis."""
    rank, given = int(packet_of(node).__name__[-2]), value_of(arguments(node))
    if "kernel_size" in given:
        return (tree_leaves(given["kernel_size"]) * rank)[:rank]
    pairs = zip(given["self"].shape[-rank:], given["output_size"], strict=True)
    return [(size + count - 1) // count + 1 for size, count in pairs]


def _reads(node: Node, has_convolutions: bool) -> int | None:
    """At how many new indices it reads an operand, or None if TensorRT does not fuse it."""
    packet = packet_of(node)
    if families.is_elementwise(node.target) or packet in _SAME_INDEX:
        return 0
    accumulates = packet is aten.index_put and arguments(node)["accumulate"]
    times = 2 if accumulates or packet in _READ_TWICE else 1
    if packet in _MOVES:
        return times
    is_product = packet in families.MATRIX_PRODUCTS
    if _is_gathered(node, has_convolutions):
        if packet in _TAPS:
            return _TAPS[packet]
        sizes = _window(node)
    elif packet in _REDUCTIONS or (is_product and not is_a_linear_layer(node)):
        sizes = [math.prod(_reduced_sizes(node))]
    else:
        return None
    is_unrolled = not is_dynamic(sizes) and max(sizes) <= families.LONGEST_UNROLLED
    return math.prod(times * size for size in sizes) if is_unrolled else None


def _joined(readers: list[_Copies]) -> _Copies:
    """Following only the busiest kernel keeps the time linear in the size of the graph."""
    kernels = defaultdict[int, set[int]](set)
    for kernel, routes, _ in readers:
        kernels[kernel] |= routes
    busiest = max(kernels, key=lambda kernel: (len(kernels[kernel]), kernel))
    return _Copies(busiest, kernels[busiest], max(r.fills for r in readers if r.kernel == busiest))


def _is_a_fill(node: Node) -> bool:
    """Whether it writes a part of a tensor by concatenating it with the rest."""
    is_a_write = packet_of(node) in (aten.slice_scatter, aten.select_scatter)
    if not is_a_write or arguments(node).get("step", 1) != 1:
        return False
    return not is_alike(value_of(node), value_of(node.args[1]))


def _forks(graph: Graph, most: int) -> list[Node]:
    """The values to store, going back from the results, so that few have over `most` copies.

    Many reads of one value are harmless, unless its readers have several copies themselves.
    """
    has_convolutions, found = any(map(is_a_convolution, graph.nodes)), []
    wanted = defaultdict[Node, list[_Copies]](list)
    inherited = Counter[Node]()  # the most copies that one of its readers has
    for place, node in reversed([*enumerate(graph.nodes)]):
        alone = _Copies(place, {0})
        kernel, routes, fills = _joined(wanted.pop(node, [alone]))
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        is_a_tensor = isinstance(value_of(node), Tensor)
        if not is_a_tensor or (reads := _reads(maker, has_convolutions)) is None:
            continue
        if is_stored := len(routes) > most and 1 < inherited[node] < len(routes):
            found.append(node)
        if is_stored or (fills >= _MOST_FILLS and _is_a_fill(maker)):
            kernel, routes, fills = alone
        fills += _is_a_fill(maker)
        for slot, operand in enumerate(tree_leaves(maker.args)):
            is_overwritten = packet_of(maker) is aten.copy and not slot
            if isinstance(operand, Node) and not is_overwritten:
                count = 1 if slot and packet_of(maker) in _WRITES else reads
                moved = {hash((way, place, slot, n)) for way in routes for n in range(count)}
                wanted[operand].append(_Copies(kernel, moved or routes, fills))
                inherited[operand] = max(inherited[operand], len(routes))
    return found


def _ends_of_kernels(graph: Graph) -> list[Node]:
    return _forks(graph, _TOO_MANY) and _forks(graph, _ENOUGH)


def _check(node: Node) -> Match | None:
    """Upstream's converter of the scatter can crash on a dynamic size."""
    converts = "index_put" in installed.applied or not is_dynamic(value_of(node).shape)
    return Match(node) if converts else None


RULE = Rule(_ends_of_kernels, _check, behind_a_scatter, Purpose.SPEED)


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


def _neighbours(x: Tensor) -> Tensor:
    for _ in range(12):
        x = x[:, 1:] * x[:, :-1]
    return x


def _is_broken_up(case: Case, compile: Compile) -> str | None:
    is_stored = any(packet_of(node) is aten.index_put for node in lowered_nodes(case, compile))
    return None if is_stored else "one kernel reads its input in 4096 ways"


def cases() -> list[Case]:
    return [Case("a stencil", _neighbours, [(torch.ones(2, 16),)], inspect=_is_broken_up)]
