"""aten.scatter_reduce"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trt_patches.fx.nodes import is_dynamic
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import change_decompositions

PATCH = Patch(
    fault="`mean` is rounded to whole numbers, and scalars, `include_self=False` and an index "
    "smaller than the source crash.",
    fix="Converts sums and means to `scatter_add`. Cases that the upstream converter's loop gets "
    "wrong fall back to PyTorch.",
    symptoms=("include_self False for scatter reduce not yet supported",),
    reports=("https://github.com/pytorch/TensorRT/pull/3153",),
)

aten = torch.ops.aten


def _added(
    x: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, mean: bool, own: bool
) -> torch.Tensor:
    if own and not mean:
        return x.scatter_add(dim, index, src)
    wide = torch.float32 if x.is_floating_point() else x.dtype
    hits = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))
    start = x if own else x.masked_fill(hits > 0, 0)
    total = start.to(wide).scatter_add(dim, index, src.to(wide))
    if mean:
        count = hits + 1 if own else hits.clamp(min=1)
        total = total / count if x.is_floating_point() else total // count
    return total.to(x.dtype)


def _choose(stock: Callable[..., Any] | None) -> Callable[..., Any]:
    def decompose(
        x: torch.Tensor,
        dim: int,
        index: torch.Tensor,
        src: torch.Tensor,
        reduce: str,
        *,
        include_self: bool = True,
    ) -> Any:
        if reduce in ("sum", "mean") and x.dtype != torch.bool:
            return _added(x, dim, index, src, reduce == "mean", include_self)
        static = not is_dynamic([*x.shape, *index.shape, *src.shape])
        plain = static and x.dim() and x.is_floating_point() and index.shape == src.shape
        fills = plain and include_self
        return stock(x, dim, index, src, reduce) if stock and fills else NotImplemented

    return decompose


def install(edits: Edits) -> None:
    change_decompositions(edits, {aten.scatter_reduce.two: _choose})


def cases() -> list[Case]:
    sample = (torch.randn(3, 4), torch.tensor([[0, 0, 2]] * 3), torch.randn(3, 3))
    return [
        Case(
            "scatter_reduce to a mean",
            lambda x, i, v: x.scatter_reduce(1, i, v, "mean"),
            [sample],
            may_fall_back=True,
        )
    ]
