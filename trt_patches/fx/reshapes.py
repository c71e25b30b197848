"""Spells out the size that a dynamic reshape asks for with -1, where that size is static.

TensorRT takes such a size for dynamic, which many layers refuse. TensorRT-RTX also bounds the -1 in
`x.view(batch, length, -1, 64)` by the largest volume over the smallest length, and the kernels that
follow can then launch millions of thread blocks that have nothing to do.

Export can record a constant that does not hold for sizes of 0 or 1, as for `x[:, :2]`. A reshape
that is given such a constant fails at those sizes. `torch_tensorrt.compile` gives a size of 1 a
part of its own then, but a program that the user has exported keeps the constant.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node

from .families import ATTENTION, RESHAPES, VIEWS_AND_CASTS
from .nodes import is_dynamic, packet_of, value_of


def spell_out(nodes: Iterable[Node]) -> bool:
    """Whether any of these nodes was such a reshape."""
    known = {node: size for node in nodes if (size := _static_value(node))}
    for node, size in known.items():
        sizes: Any = node.args[1]
        node.update_arg(1, [size if each == -1 else each for each in sizes])
    return bool(known)


def splits_heads(node: Node) -> bool:
    """Whether it is a view that attention reads."""
    return packet_of(node) in VIEWS_AND_CASTS and any(
        packet_of(user) in ATTENTION or splits_heads(user) for user in node.users
    )


def _static_value(node: Node) -> int | None:
    sizes = node.args[1] if packet_of(node) in RESHAPES else None
    if not isinstance(sizes, Sequence) or -1 not in sizes:
        return None
    shape = value_of(node).shape
    size = shape[sizes.index(-1)]
    return int(size) if is_dynamic(shape) and not is_dynamic(size) else None
