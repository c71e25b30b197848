"""Keeps a matrix product with a dynamic number of rows from ever having just one.

If the first size for which TensorRT-RTX 1.4 specializes a product has one row, it uses that kernel
for all later sizes too, and computes only their first row. On Hopper, 1.6 gives a dynamic product
of one row a kernel that uses no tensor cores.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.families import MATRIX_PRODUCTS
from trt_patches.fx.nodes import (
    expression_bounds,
    factors_of,
    is_dynamic,
    packet_of,
    ranges_of,
    value_of,
)
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes
from trt_patches.upstream.pytorch import expression_of, hint_of

PATCH = Patch(
    fault="On TensorRT-RTX 1.4, once a dynamic engine has been called with a batch of 1, its "
    "linear layers can compute only the first row of every larger batch. Later releases are slow "
    "for one row on Hopper.",
    fix="Gives such a product one more row, and drops it from the result. After 1.4 it does so "
    "only for large weights, where the usual size has one row.",
)

aten = torch.ops.aten
_PRODUCTS = MATRIX_PRODUCTS | {aten.addmm}
_LARGE = 2**20  # weights, below which the padding's own kernels would take up the gain


def _may_be_one(size: Any) -> bool:
    """Export takes 2 for the least of a range that starts at 1."""
    if not is_dynamic(size):
        return False
    lows = {s: expression_bounds(s, ranges_of(size))[0] for s in expression_of(size).free_symbols}
    return bool(expression_of(size).subs({s: 1 if n <= 2 else n for s, n in lows.items()}) <= 1)


def _check(node: Node) -> Match | None:
    left, right = value_of(factors_of(node))
    if left.dim() < 2 or right.dim() < 2:
        return None
    rows = math.prod(left.shape[:-1]) if right.dim() == 2 else left.shape[-2]
    is_padded = _may_be_one(rows) and (_reuses_kernels() or _is_usually_slow(rows, right))
    return Match(packet_of(node), node.args, node.kwargs) if is_padded else None


def _reuses_kernels() -> bool:
    return upstream.is_rtx() and not upstream.does("kernels for one row kept apart")


def _is_usually_slow(rows: Any, weight: Tensor) -> bool:
    """Export traces a usual size of 1 at 2."""
    is_large = weight.dim() == 2 and not is_dynamic(weight.shape) and weight.numel() >= _LARGE
    return is_large and (hint_of(rows) or math.inf) <= 2 ** len(expression_of(rows).free_symbols)


def _with_a_row_more(op: Any, args: Any, kwargs: Any) -> Tensor:
    if op is aten.addmm:
        bias, beta, alpha = args[0], kwargs.get("beta", 1), kwargs.get("alpha", 1)
        product = _with_a_row_more(aten.mm, args[1:], {})
        product = product if alpha == 1 else product * alpha
        return product + (bias if beta == 1 else bias * beta) if beta else product
    multiply: Any = F.linear if op is aten.linear else torch.matmul
    whole: Tensor = multiply(F.pad(args[0], (0, 0, 0, 1)), *args[1:], **kwargs)
    return whole.narrow(-2, 0, args[0].shape[-2])


RULE = Rule(calls_of(_PRODUCTS), _check, _with_a_row_more, Purpose.GUARD)


def not_needed() -> str | None:
    is_prone = _reuses_kernels() or upstream.is_rtx_on_hopper()
    return None if is_prone else "this TensorRT is not known to be wrong or slow for one row"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD, RULE)


def _never_has_one_row(case: Case, compile: Compile) -> str | None:
    """The fault depends on when a background thread finishes, so this reads the graph."""
    products = [node for node in lowered_nodes(case, compile) if packet_of(node) in _PRODUCTS]
    return "a product can have one row" if any(map(_check, products)) else None


def cases() -> list[Case]:
    samples = [(torch.randn(n, 1024),) for n in (2, 1, 5)]
    batch = ({0: Dim("batch", min=1, max=9)},)
    inspect = None if not_needed() else _never_has_one_row
    return [Case("a batch of 1, then more", nn.Linear(1024, 1024), samples, batch, inspect=inspect)]
