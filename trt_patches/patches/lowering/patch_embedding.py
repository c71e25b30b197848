"""A convolution whose windows do not overlap is a rearrangement and one matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from trt_patches.fx.families import CONVOLUTIONS
from trt_patches.fx.nodes import arguments, is_a_plain_convolution, packet_of, value_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes

PATCH = Patch(
    fault="The patch embedding of a vision transformer is a convolution over three channels, which "
    "tensor cores serve badly. It can take as long as three whole blocks.",
    fix="Cuts the image into its patches, and multiplies those with the weights as one matrix.",
)

_MOST_CHANNELS = 4  # with more, the convolution's own kernel makes good use of tensor cores
_LEAST_WINDOW = 16  # elements


def _check(node: Node) -> Match | None:
    given: dict[str, Any] = arguments(node)
    x, weight = value_of(given["input"]), value_of(given["weight"])
    if not is_a_plain_convolution(node):
        return None
    outputs, channels, *window = weight.shape
    strides = [*given["stride"]] * len(window)
    is_tiled = strides[: len(window)] == window and {*given["padding"]} == {0}
    is_narrow = outputs and 0 < channels <= _MOST_CHANNELS and math.prod(window) >= _LEAST_WINDOW
    if is_tiled and is_narrow and x.is_floating_point():
        is_permuted = all(packet_of(user) is torch.ops.aten.permute for user in node.users)
        return Match(given["input"], given["weight"], given["bias"], window, is_permuted)
    return None


def _as_a_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Sequence[int], is_permuted: bool
) -> Tensor:
    """It ends as its reader begins, since TensorRT merges no transpositions across a reshape."""
    batch, channels, *sizes = x.shape
    counts, rank = [size // side for size, side in zip(sizes, window, strict=True)], len(window)
    for axis, (size, count, side) in enumerate(zip(sizes, counts, window, strict=True), 2):
        x = x if size == count * side else x.narrow(axis, 0, count * side)
    x = x.reshape(batch, channels, *(n for pair in zip(counts, window, strict=True) for n in pair))
    patches = x.permute(0, *range(2, 2 * rank + 2, 2), *range(1, 2 * rank + 2, 2))
    terms = channels * math.prod(window)
    rows = patches.reshape(batch, math.prod(counts), terms)
    embedded = F.linear(rows, weight.reshape(len(weight), terms), bias)
    if is_permuted:
        return embedded.reshape(batch, *counts, len(weight)).movedim(-1, 1)
    return embedded.permute(0, 2, 1).reshape(batch, len(weight), *counts)


RULE = Rule(calls_of(CONVOLUTIONS), _check, _as_a_product, Purpose.SPEED)


def install(edits: Edits) -> None:
    rewrite(edits, route.SPEED_UP, RULE)


def _is_a_product(case: Case, compile: Compile) -> str | None:
    is_left = any(packet_of(node) in CONVOLUTIONS for node in lowered_nodes(case, compile))
    return "it is still a convolution" if is_left else None


def cases() -> list[Case]:
    samples = [(torch.randn(2, 3, 32, 48),)]
    return [Case("a patch embedding", nn.Conv2d(3, 8, 16, 16), samples, inspect=_is_a_product)]
