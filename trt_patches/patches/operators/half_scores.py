"""Keeps the scores of half-precision attention in float32 where no fused kernel does that."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from sympy import Integer
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.attention import can_be_spelled_out, spelled_out, summed_in_float32
from trt_patches.fx.nodes import bounds, is_dynamic, known_equal, tensors_of
from trt_patches.network import HALVES, Tensor
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream import interpreter
from trt_patches.upstream.pytorch import expression_of

PATCH = Patch(
    fault="TensorRT does not fuse attention whose heads are up to 8 or over 256 wide, one query "
    "over very many keys, or a small attention with one head and one item. Its scores are then "
    "rounded to fp16 or bf16, which changes the result where they are large, and gives NaN if they "
    "overflow.",
    fix="Keeps those scores in float32, as PyTorch does, unless `use_fp32_acc` is off.",
)

# These limits are read off the engines that TensorRT-RTX 1.4 and 1.6 build.
_FUSED_WIDTHS = range(9, 257)
_MOST_KEYS = 24000  # for one query
_NARROW = 96  # One head of one item is fused from 2**24 scores up to this width, else from 2**26.


def _most(size: Any) -> float:
    """TensorRT goes by the engine's profile, which ends even if the declared range does not."""
    if not is_dynamic(size):
        return int(size)
    spans = interpreter.profile(interpreter.current())
    most = expression_of(size).xreplace({expression_of(n): Integer(end) for n, (*_, end) in spans})
    return int(most) if most.is_number else bounds(size)[1]


def _is_unfused(node: Node) -> bool:
    if not can_be_spelled_out(node, may_be_fused=False):
        return False
    query, key = tensors_of(node.args[:2])
    if query.dtype not in HALVES:
        return False
    rows, keys, width = _most(query.shape[2]), _most(key.shape[2]), int(query.shape[3])
    is_alone = known_equal(query.shape[:2], (1, 1)) and upstream.does("no fusion of one small head")
    if rows == 1:
        return is_alone or keys > _MOST_KEYS or width >= _FUSED_WIDTHS.stop
    is_small = rows * keys < (2**24 if width <= _NARROW else 2**26)
    return (is_alone and is_small) or width not in _FUSED_WIDTHS


def _mixed(weights: Tensor, values: Tensor) -> Tensor:
    return summed_in_float32(weights.cast(values.dtype), values)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    if not interpreter.current().compilation_settings.use_fp32_acc:
        return convert(args)
    compilation.note(__name__)
    return spelled_out(args, kwargs, _mixed, has_wide_scores=True)


def install(edits: Edits) -> None:
    adapt(edits, _is_unfused, _adapt)


def _is_near(case: Case, compile: Compile) -> str | None:
    [sample] = case.samples
    error = (compile(case)(*sample) - case.model(*(x.double() for x in sample))).abs().max()
    return None if error < 0.03 else f"it is off by {error:.2g}"


def cases() -> list[Case]:
    sample = tuple((torch.randn(2, 4, 64, 8) * size).bfloat16() for size in (6, 6, 0.5))
    model = F.scaled_dot_product_attention
    return [Case("large scores in bfloat16", lambda *x: model(*x), [sample], inspect=_is_near)]
