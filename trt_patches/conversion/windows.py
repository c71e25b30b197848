"""Which nodes TensorRT's pooling and resize layers can do. The others are made of gathers."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.nodes import arguments, is_dynamic, value_of
from trt_patches.upstream.pytorch import expression_of, tree_leaves

_LONGEST = 256  # a window of 2048 crashes TensorRT-RTX's kernel


def _are_short(*lengths: Any) -> bool:
    known = (n for n in tree_leaves(lengths) if isinstance(n, int))
    return not upstream.is_rtx() or all(n <= _LONGEST for n in known)


def suits_the_pooling_layer(rank: int, node: Node) -> bool:
    """The upstream validators go on to look at the other options."""
    x, given = value_of(node.args[0]), arguments(node)
    if x is None:
        return True
    options = (given[name] for name in ("kernel_size", "stride", "padding"))
    spelt_out = all(isinstance(o, int) or len(o) in (0, rank) for o in options)
    is_batch = x.dim() == rank + 2 and not is_dynamic(x.shape[1])
    return is_batch and spelt_out and _are_short(given["kernel_size"], given["stride"])


def divides_evenly(node: Node) -> bool:
    x, counts = value_of(node.args)
    if x is None:
        return True
    sizes = x.shape[-len(counts) :]
    static = x.dim() == len(counts) + 2 and not is_dynamic([*x.shape[1:], *counts])
    return static and all(
        size % count == 0 and _are_short(int(size // count))
        for size, count in zip(sizes, counts, strict=True)
    )


def _is_a_difference(size: Any) -> bool:
    """As `n - n // 2` is. TensorRT finds that it could be negative, and refuses to scale it."""
    terms = expression_of(size).as_coefficients_dict() if is_dynamic(size) else {}
    return any(factor < 0 and term.free_symbols for term, factor in terms.items())


def suits_the_resize_layer(node: Node) -> bool:
    x, size, *_, factors = value_of(node.args)
    if x is None or not factors:
        return x is None or not is_dynamic(size)
    if not all(isinstance(factor, (int, float)) for factor in factors):
        return False
    if any(map(_is_a_difference, x.shape[2:])):
        return False
    pairs = zip(x.shape[2:], factors, strict=True)
    return all(float(f if is_dynamic(n) else int(n) * f).is_integer() for n, f in pairs)
