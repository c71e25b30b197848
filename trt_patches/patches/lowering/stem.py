"""Rewrites a network's first convolution so that it has enough channels for tensor cores.

The pixels of each row of a window are laid side by side as channels. The convolution over those has
a window of one column, and adds up the very same products.
"""

from __future__ import annotations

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
from trt_patches.pipeline.timed import unless_rtx_on_hopper

PATCH = Patch(
    fault="With TensorRT-RTX on Hopper, ResNet-50's first convolution, over three channels, takes "
    "a fifth of the model's time.",
    fix="Moves the columns of each window into the channels first.",
)

_LEAST_WIDTH = 5  # of the window
_CHANNEL_MULTIPLE = 8


def _check(node: Node) -> Match | None:
    given: dict[str, Any] = arguments(node)
    x, weight = value_of(given["input"]), value_of(given["weight"])
    if x.dim() != 4 or not is_a_plain_convolution(node):
        return None
    is_a_stem = weight.shape[1] == 3 and weight.shape[3] >= _LEAST_WIDTH
    if is_a_stem and x.dtype == torch.float16:
        stride, padding = (([*given[name]] * 2)[:2] for name in ("stride", "padding"))
        return Match(given["input"], given["weight"], given["bias"], stride, padding)
    return None


def _side_by_side(columns: list[Tensor]) -> Tensor:
    joined = torch.cat(columns, 1)
    return F.pad(joined, (0, 0, 0, 0, 0, -joined.shape[1] % _CHANNEL_MULTIPLE))


def _over_columns(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    x, width = F.pad(x, (padding[1], padding[1])), weight.shape[3]
    reach = x.shape[3] - width + 1
    pixels = _side_by_side([x[..., n : n + reach : stride[1]] for n in range(width)])
    weights = _side_by_side([weight[..., n : n + 1] for n in range(width)])
    return F.conv2d(pixels, weights, bias, (stride[0], 1), (padding[0], 0))


RULE = Rule(calls_of(CONVOLUTIONS), _check, _over_columns, Purpose.SPEED)


not_needed = unless_rtx_on_hopper


def install(edits: Edits) -> None:
    rewrite(edits, route.SPEED_UP, RULE)


def _has_more_channels(case: Case, compile: Compile) -> str | None:
    nodes = lowered_nodes(case, compile)
    is_left = any(packet_of(n) in CONVOLUTIONS and value_of(n.args[0]).shape[1] == 3 for n in nodes)
    return "it still has three channels" if is_left else None


def cases() -> list[Case]:
    model, samples = nn.Conv2d(3, 8, 7, 2, 3).half(), [(torch.randn(2, 3, 32, 31).half(),)]
    return [Case("a stem", model, samples, inspect=None if not_needed() else _has_more_channels)]
