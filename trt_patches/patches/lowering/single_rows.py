"""Keeps a matrix product with a dynamic number of rows from ever having just one.

If the first size for which TensorRT-RTX 1.4 specializes a product has one row, it uses that kernel
for all later sizes too, and computes only their first row.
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
from trt_patches.fx.nodes import expression_bounds, is_dynamic, packet_of, ranges_of, value_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes
from trt_patches.upstream.pytorch import expression_of

PATCH = Patch(
    fault="On TensorRT-RTX 1.4, once a dynamic engine has been called with a batch of 1, its "
    "linear layers can compute only the first row of every larger batch.",
    fix="Gives such a product one more row, and drops it from the result.",
)

aten = torch.ops.aten
_PRODUCTS = MATRIX_PRODUCTS | {aten.addmm}


def _may_be_one(size: Any) -> bool:
    """Export takes 2 for the least of a range that starts at 1."""
    if not is_dynamic(size):
        return False
    lows = {s: expression_bounds(s, ranges_of(size))[0] for s in expression_of(size).free_symbols}
    return bool(expression_of(size).subs({s: 1 if n <= 2 else n for s, n in lows.items()}) <= 1)


def _check(node: Node) -> Match | None:
    is_addmm = packet_of(node) is aten.addmm
    left, right = value_of(node.args[is_addmm : 2 + is_addmm])
    if left.dim() < 2 or right.dim() < 2:
        return None
    rows = math.prod(left.shape[:-1]) if right.dim() == 2 else left.shape[-2]
    return Match(packet_of(node), node.args, node.kwargs) if _may_be_one(rows) else None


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
    is_prone = upstream.is_rtx() and not upstream.does("kernels for one row kept apart")
    return None if is_prone else "this TensorRT does not reuse a kernel for one row"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD, RULE)


def _never_has_one_row(case: Case, compile: Compile) -> str | None:
    """The fault depends on when a background thread finishes, so this reads the graph."""
    products = [node for node in lowered_nodes(case, compile) if packet_of(node) in _PRODUCTS]
    return "a product can have one row" if any(map(_check, products)) else None


def cases() -> list[Case]:
    samples, batch = [(torch.randn(n, 32),) for n in (8, 1, 5)], ({0: Dim("batch", min=1, max=9)},)
    inspect = None if not_needed() else _never_has_one_row
    return [Case("a batch of 1, then more", nn.Linear(32, 8), samples, batch, inspect=inspect)]
