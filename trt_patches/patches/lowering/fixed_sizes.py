"""Replaces a size by its value if that is the same over the whole ranges.

After `x.reshape(-1, 8)` of a padded length n, PyTorch can record the 8 as `n // (n // 8)`.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from trt_patches.fx.expressions import evaluated
from trt_patches.fx.nodes import expression_bounds, is_dynamic, ranges_of, value_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes
from trt_patches.upstream.pytorch import expression_of

PATCH = Patch(
    fault="The size of a chunk of a padded sequence, as in Mamba, counts as dynamic, which fails "
    "the build.",
    fix="Evaluates the size over the whole input ranges, and makes it static if it never changes.",
    symptoms=("host_instr.cpp",),
)

_MOST_POINTS = 2**20


def _only_value(expression: Any, ranges: Any) -> int | None:
    quotients = (
        part for part in expression.atoms(sympy.Function) if type(part).__name__ == "FloorDiv"
    )
    if not any(quotient.args[1].free_symbols for quotient in quotients):
        return None
    spans = {symbol: expression_bounds(symbol, ranges) for symbol in expression.free_symbols}
    if math.prod(high - low + 2 for low, high in spans.values()) > _MOST_POINTS:
        return None
    lines = (np.arange(1 if low == 2 else low, high + 1) for low, high in spans.values())
    values = np.unique(evaluated(expression, dict(zip(spans, np.ix_(*lines), strict=True))))
    return int(values[0]) if len(values) == 1 else None


def _fix(gm: GraphModule) -> bool:
    sizes = {n: size for n in gm.graph.nodes if isinstance(size := value_of(n), torch.SymInt)}
    sizes = {
        node: size for node, size in sizes.items() if is_dynamic(size) and node.op != "placeholder"
    }
    only_value = functools.cache(
        lambda size: _only_value(size, ranges_of(next(iter(sizes.values()))))
    )
    fixed = {
        node: n
        for node, size in sizes.items()
        if (n := only_value(expression_of(size))) is not None
    }
    for user in {user for node in fixed for user in node.users if user.op != "output"}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: fixed.get(n, n))
    return bool(fixed)


def install(edits: Edits) -> None:
    rewrite(edits, route.NORMALIZE, Pass(_fix, Purpose.SPEED))


def _chunked(x: torch.Tensor) -> torch.Tensor:
    length = x.shape[0] + -x.shape[0] % 8
    size = length // (length // 8)
    return x.sum() * torch.ones(size, size, device=x.device).tril()


def _has_fixed_chunks(case: Case, compile: Compile) -> str | None:
    makers = (n for n in lowered_nodes(case, compile) if n.target is torch.ops.aten.full.default)
    return "the size is dynamic" if any(node.all_input_nodes for node in makers) else None


def cases() -> list[Case]:
    sizes = ({0: torch.export.Dim.DYNAMIC(min=9, max=64)},)
    return [
        Case("the size of a chunk", _chunked, [(torch.ones(20),)], sizes, inspect=_has_fixed_chunks)
    ]
