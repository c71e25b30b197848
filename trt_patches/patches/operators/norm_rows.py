"""Computes a layer norm over a matrix of rows where its result is then permuted.

TensorRT-RTX otherwise takes the permutation for a transposition, and goes through the tensor in
tiles, even where the channels stay last in memory.
"""

from __future__ import annotations

from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.inspection import layer_ranks
from trt_patches.conversion.norms import over_rows, readers_of_a_norm
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.pipeline.timed import unless_rtx_1_6_on_hopper

PATCH = Patch(
    fault="With TensorRT-RTX on Hopper, a layer norm over the channels of an image takes twice as "
    "long if they are then moved to the front, as they are for a convolution.",
    fix="Normalizes the pixels as the rows of a matrix.",
)


def _is_before_channels_first(node: Node) -> bool:
    steps = [(reader.target, *reader.args[1:]) for reader in readers_of_a_norm(node)]
    return steps == [(torch.ops.aten.permute.default, [0, 3, 1, 2])]


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    compilation.note(__name__)
    return over_rows(convert, node, args, kwargs)


not_needed = unless_rtx_1_6_on_hopper


def install(edits: Edits) -> None:
    upstream.hook("registry")
    adapt(edits, _is_before_channels_first, _adapt)


def _channels_first(x: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x * 2, x.shape[3:]).permute(0, 3, 1, 2)


def _is_over_rows(case: Case, compile: Compile) -> str | None:
    ranks = layer_ranks(case, compile, trt.LayerType.NORMALIZATION)
    return None if ranks == {2} else "it normalizes an image"


def cases() -> list[Case]:
    samples, inspect = [(torch.randn(2, 5, 6, 16).half(),)], None if not_needed() else _is_over_rows
    return [Case("a norm over channels", _channels_first, samples, inspect=inspect)]
