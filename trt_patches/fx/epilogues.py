"""Products, and the pointwise work that TensorRT can fuse into their kernels."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Node

from .families import BIASED_PRODUCTS, MATRIX_PRODUCTS, PRODUCTS, joins_an_epilogue
from .nodes import factors_of, is_a_convolution, packet_of, value_of

_LONGEST = 12  # nodes in an epilogue


def is_a_product(node: Node) -> bool:
    return packet_of(node) in PRODUCTS or is_a_convolution(node)


def is_a_linear_layer(node: Node) -> bool:
    """Whether it multiplies by a single matrix, unlike the products of attention."""
    is_a_matrix_product = packet_of(node) in MATRIX_PRODUCTS | BIASED_PRODUCTS
    return is_a_matrix_product and value_of(factors_of(node)[1]).dim() == 2


def is_pointwise(node: Node) -> bool:
    return joins_an_epilogue(node.target)


def behind(node: Node, passes: Callable[[Node], bool] = is_pointwise) -> set[Node]:
    """The node and what it is computed from, as far back as nodes pass."""
    return _reached(node, lambda each: each.all_input_nodes if passes(each) else [])


def ahead(node: Node, joins: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """The node and the pointwise work that follows from it, as far as that joins its kernel."""
    return _reached(node, lambda each: [n for n in each.users if is_pointwise(n) and joins(n)])


def follows_a_convolution(node: Node) -> bool:
    return any(map(is_a_convolution, behind(node)))


def _reached(node: Node, neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    found, front = {node}, {node}
    for _ in range(_LONGEST):
        front = {other for each in front for other in neighbours(each)} - found
        found |= front
    return found
