"""Folds a half-precision batch norm into the convolution before it.

The weights are scaled in float32 and rounded once each, so their errors average out. A rounded
scale would shift a whole channel, and float32 arithmetic after the convolution is slow.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.nodes import arguments, constant_of, tensors_of, value_of
from trt_patches.network import HALVES
from trt_patches.patching import compilation
from trt_patches.pipeline import Match, Purpose, Rule, calls_of
from trt_patches.upstream.partitioning import is_named_for_pytorch
from trt_patches.upstream.pytorch import real_tensors, tree_map_only

aten = torch.ops.aten


def _is_constant(node: Node) -> bool:
    is_cast = node.target is aten._to_copy.default
    return _is_constant(node.all_input_nodes[0]) if is_cast else node.op == "get_attr"


def _can_fold(norm: Node, settings: Any) -> bool:
    convolution, *statistics = norm.all_input_nodes
    if convolution.target is not aten.convolution.default or len(convolution.users) > 1:
        return False
    if [user.args[1:] for user in norm.users] != [(0,)]:
        return False
    is_half = [tensor.dtype in HALVES for tensor in tensors_of(convolution)] == [True]
    weights = [*convolution.all_input_nodes[1:], *statistics]
    is_fixed = len(convolution.all_input_nodes) > 1 and all(map(_is_constant, weights))
    given = arguments(convolution)  # in an engine, a grouped one with a bias gets a slower kernel
    is_as_fast = given["groups"] == 1 or is_named_for_pytorch(convolution, settings)
    is_plain = is_half and is_fixed and not given["transposed"] and is_as_fast
    # A refit must find the same layers for other weights.
    return is_plain and getattr(settings, "immutable_weights", True) and _keeps_its_digits(norm)


def _keeps_its_digits(norm: Node) -> bool:
    """Whether folding is safe.

    In fp16, a channel's scaled weights can underflow, and those weights or the channel's shift can
    overflow.
    """
    convolution, gain, _, mean, variance, _, eps = arguments(norm).values()
    limits = torch.finfo(value_of(convolution).dtype)
    with real_tensors():
        scale = (_value(variance) + eps).rsqrt() * (_value(gain).abs() if gain else 1)
        largest = _value(convolution.args[1]).flatten(1).abs().amax(1) * scale
        is_normal = (largest >= 4 * limits.smallest_normal) | (largest == 0)
        is_finite = largest.maximum(_value(mean).abs() * scale) < limits.max / 4
        return bool((is_normal & is_finite).all())


def _value(constant: Node) -> torch.Tensor:
    if constant.op != "get_attr":
        return _value(constant.all_input_nodes[0])
    held: torch.Tensor = constant_of(constant)
    return held.detach().float().cpu()


def _check(norm: Node) -> Match | None:
    if not _can_fold(norm, compilation.lowering().settings):
        return None
    convolution, *parameters, _, eps = arguments(norm).values()
    return Match([*arguments(convolution).values()], parameters, eps)


def _folded(convolution: list[Any], parameters: list[Any], eps: float) -> Tensor:
    """Torch-TensorRT then folds the arithmetic on the weights into constants."""
    x, weight, bias, *options = convolution
    gain, shift, mean, variance = tree_map_only(Tensor, Tensor.float, parameters)
    scale = (variance + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    offset = (-mean if bias is None else bias.float() - mean) * scale
    offset = offset if shift is None else offset + shift
    scaled = weight.float() * scale.reshape(-1, *[1] * (weight.dim() - 1))
    return torch.convolution(x, scaled.to(weight.dtype), offset.to(weight.dtype), *options)


RULE = Rule(
    calls_of({aten._native_batch_norm_legit_no_training.default}), _check, _folded, Purpose.SPEED
)
