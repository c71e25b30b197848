"""Finds where two different reads of a tensor, at one offset, meet on their way to a reduction."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from trt_patches.fx.families import (
    JOINS,
    LONGEST_UNROLLED,
    MADE_OF_SLICES,
    MATRIX_PRODUCTS,
    NORMS,
    PRODUCTS,
    REARRANGEMENTS,
    RESHAPES,
    SPLITS,
    SUMS,
    UNIT_AXES,
    VECTOR_PRODUCTS,
    is_elementwise,
    packets,
)
from trt_patches.fx.nodes import arguments, is_dynamic, packet_of, tensors_of, value_of
from trt_patches.upstream import aliasing

aten = torch.ops.aten
_SPLITS = SPLITS | packets("unbind")
_PRODUCTS = MATRIX_PRODUCTS | VECTOR_PRODUCTS
_POOLS = packets("_adaptive_avg_pool2d _adaptive_avg_pool3d")
_REDUCTIONS = SUMS | NORMS | _PRODUCTS | _POOLS
_WITHOUT_SUMS = PRODUCTS - _PRODUCTS | REARRANGEMENTS
_WITHOUT_SUMS |= packets(
    "index index_select gather embedding index_put index_copy scatter slice_scatter copy_ cumsum"
)
_UNROLLED = 4  # an axis up to this length is always unrolled into slices, unless the type is bf16
_FARTHEST = 32  # operators that are looked back through


class _Read(NamedTuple):
    source: Node
    offset: int | None  # if it is known
    route: tuple[Node, ...]  # the operators on the way that change the index


def _shape(node: Any) -> list[int]:
    return [int(size) for size in tensors_of(node)[0].shape]


def _is_static(node: Node) -> bool:
    nodes = (node, *node.all_input_nodes)
    shapes = [tuple(tensor.shape) for tensor in tensors_of(nodes)]
    return all(map(tensors_of, nodes)) and not is_dynamic(shapes)


def _reduced_length(node: Node) -> int:
    """How many elements go into each result, or 0 if it is no reduction."""
    packet = packet_of(node)
    if packet not in _REDUCTIONS or not _is_static(node):
        return 0
    shape = _shape(node.args[0]) or [1]
    if packet in _PRODUCTS:
        return shape[-1]
    if packet not in NORMS:
        return math.prod(shape) // max(math.prod(_shape(node)), 1)
    given = arguments(node)
    return int(shape[given["dim"]] if "dim" in given else math.prod(given["normalized_shape"]))


def _may_hide_a_reduction(node: Node) -> bool:
    """Converters such as those of `argmax` and group norm reduce, and others build nothing."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    return packet_of(node) not in _WITHOUT_SUMS and _is_static(node) and not _is_fused(node)


def _is_reducing_kernel(node: Node) -> bool:
    """Whether the node runs as a reduction. A product does only if its result is one column."""
    if packet_of(node) not in _REDUCTIONS:
        return _may_hide_a_reduction(node)
    length = _reduced_length(node)
    if length == 1:  # there is nothing to spell out, and a product becomes a multiplication
        return packet_of(node) not in _PRODUCTS
    if not length or (length <= _UNROLLED and tensors_of(node.args[0])[0].dtype != torch.bfloat16):
        return False
    is_gemm = packet_of(node) in _PRODUCTS and node.target != aten.mv.default
    return not (is_gemm and _shape(node)[-1:] > [1])


def _start(node: Node) -> int | None:
    """The offset at which a part of a tensor starts along its axis."""
    if node.target is operator.getitem:
        whole, number = node.all_input_nodes[0], value_of(node.args[1])
        if packet_of(whole) not in _SPLITS:
            return None
        before, axis = tensors_of(whole)[:number], arguments(whole)["dim"]
        return (
            len(before) if packet_of(whole) is aten.unbind else sum(t.shape[axis] for t in before)
        )
    if node.target not in (aten.slice.Tensor, aten.select.int):
        return None
    x, axis, start, *_ = arguments(node).values()
    return slice(start, None).indices(_shape(x)[axis])[0] if not isinstance(start, Node) else None


def _is_fused(node: Node) -> bool:
    """Whether a reduction's kernel can take it in and still share loads."""
    if node.op != "call_function" or not _is_static(node):
        return False
    packet = packet_of(node)
    if packet is aten.slice_scatter and aliasing.allowed(node):  # it is a layer of its own
        return False
    if packet in RESHAPES | UNIT_AXES:  # one that merges or splits axes ends the sharing
        before, after = ([n for n in _shape(side) if n != 1] for side in (node.args[0], node))
        return before == after
    if node.target is operator.getitem:
        return _is_fused(node.all_input_nodes[0])
    return (
        is_elementwise(node.target)
        or packet in REARRANGEMENTS | JOINS | _SPLITS | MADE_OF_SLICES | {aten.expand}
        or _start(node) is not None
        or 0 < _reduced_length(node) <= LONGEST_UNROLLED
    )


def _reads(node: Node, known: dict[Node, dict[_Read, int]]) -> dict[_Read, int]:
    """Each with its distance from the node."""
    offsets: Any = [0]
    if (start := _start(node)) is not None:
        offsets = [start]
    elif length := _reduced_length(node):
        offsets = range(length)
    is_part = start is not None and [_shape(node)] != [
        list(whole.shape) for whole in tensors_of(node.args[0])
    ]
    is_sliced = packet_of(node) in MADE_OF_SLICES  # their offsets are not followed here
    moves = is_part or is_sliced or len(offsets) > 1 or packet_of(node) in REARRANGEMENTS | JOINS
    found: dict[_Read, int] = {}
    for operand in (n for n in node.all_input_nodes if n.op != "get_attr"):
        for read, distance in ({_Read(operand, 0, ()): 0} | known.get(operand, {})).items():
            if distance < _FARTHEST:
                route = (*read.route, node) if moves else read.route
                for step in offsets:
                    offset = None if is_sliced or read.offset is None else read.offset + step
                    found[_Read(read.source, offset, route)] = distance + 1
    return found


def _differ(first: tuple[Node, ...], second: tuple[Node, ...]) -> bool:
    """Two views of a whole tensor, as in an outer product, are told apart."""
    own = [{*map(packet_of, {*a} - {*b})} for a, b in ((first, second), (second, first))]
    return first != second and not all(kinds and kinds <= REARRANGEMENTS for kinds in own)


def _clash(node: Node, reads: dict[_Read, int]) -> bool:
    whole = node.all_input_nodes[0] if node.target is operator.getitem else node
    if packet_of(whole) in NORMS and _reduced_length(whole) > 1:
        return True  # it reads its operand both whole and in slices
    anywhere = (read for read in reads if read.offset is None)
    if any(a.source is b.source and a.route != b.route for a in anywhere for b in reads):
        return True
    routes: dict[tuple[Node, int | None], tuple[Node, ...]] = {}
    return any(_differ(routes.setdefault(read[:2], read.route), read.route) for read in reads)


def clashes(graph: Graph) -> list[Node]:
    """The nodes whose results need a gather, so that no reduction has conflicting reads."""
    fused: set[Node] = set()
    for node in reversed(graph.nodes):
        is_taken = any(user in fused or _is_reducing_kernel(user) for user in node.users)
        if is_taken and _is_fused(node):
            fused.add(node)
    known: dict[Node, dict[_Read, int]] = {}
    found = []
    for node in (n for n in graph.nodes if n in fused):
        reads = _reads(node, known)
        if isinstance(value_of(node), torch.Tensor) and _clash(node, reads):
            found.append(node)
        else:
            known[node] = reads
    return found
