"""Sizes that depend on the data, which TensorRT-RTX can consume but not produce."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trt_patches import upstream
from trt_patches.fx.nodes import bounds
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch
from trt_patches.upstream.pytorch import hint_of

PATCH = Patch(
    fault="On TensorRT-RTX `nonzero` and a float from `.item()` abort the build through 2.14,"
    " and a size with no upper bound gets an unusable profile.",
    fix="Runs those nodes in PyTorch.",
    symptoms=("This is only available in non TensorRT-RTX environments",),
    reports=("https://github.com/pytorch/TensorRT/pull/4692",),
)


def _beyond_the_engine(node: Node, settings: Any) -> str | None:
    if node.target is torch.ops.aten.nonzero.default or node.meta.get("unbacked_bindings"):
        return "TensorRT-RTX cannot make a size or a number from the data"
    neighbours = (node, *node.all_input_nodes)
    if any(map(_unbounded, neighbours)):
        return "a size that comes from the data has no upper bound"
    return "it has a float from the data" if any(map(_float_from_data, neighbours)) else None


def _float_from_data(node: Node) -> bool:
    """Before 2.15 an engine cannot take such a number as an input."""
    value = node.meta.get("val")
    if not isinstance(value, torch.SymFloat) or upstream.does("floats as engine inputs"):
        return False
    return bool(free_unbacked_symbols(value))


def _unbounded(node: Node) -> bool:
    """No profile can be made for such a size: the upstream guess for its maximum is 0."""
    value = node.meta.get("val")
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return any(
        isinstance(size, torch.SymInt)
        and hint_of(size) is None
        and bool(free_unbacked_symbols(size))
        and bounds(size)[1] == math.inf
        for size in sizes
    )


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "standard TensorRT makes such sizes itself"


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _beyond_the_engine)


def _counted(count: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return torch.repeat_interleave(count)[:, None] + x * 2


def cases() -> list[Case]:
    return [
        Case(
            "rows picked by the data",
            lambda x: x[torch.where(x[:, 0] > 0)[0]] * 2,
            [rows()[0], (-rows()[0][0],)],
            may_fall_back=True,
        ),
        Case(
            "a count taken from the data",
            _counted,
            [(torch.tensor([n]), torch.randn(4)) for n in (3, 100000)],
            may_fall_back=True,
        ),
    ]
