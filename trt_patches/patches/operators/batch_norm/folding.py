"""Folds a batch norm of halves into the convolution before it.

The weights are scaled in float32 and rounded once each, so their errors average out. A rounded
scale would shift a whole channel, and float32 arithmetic after the convolution is slow.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches.fx.emit import cast, emit, erase_unread, reshaped
from trt_patches.fx.nodes import arguments, tensors_of, value_of
from trt_patches.network import HALVES
from trt_patches.patching import journal
from trt_patches.upstream.calls import lowering_settings
from trt_patches.upstream.partitioning import is_named_for_pytorch
from trt_patches.upstream.pytorch import real_tensors

aten = torch.ops.aten


def _is_constant(node: Node) -> bool:
    is_cast = node.target is aten._to_copy.default
    return _is_constant(node.all_input_nodes[0]) if is_cast else node.op == "get_attr"


def _can_fold(norm: Node, settings: Any) -> bool:
    convolution, *statistics = norm.all_input_nodes
    if convolution.target is not aten.convolution.default or len(convolution.users) > 1:
        return False
    if is_named_for_pytorch(norm, settings) or any(user.args[1:] != (0,) for user in norm.users):
        return False
    is_half = [tensor.dtype in HALVES for tensor in tensors_of(convolution)] == [True]
    weights = [*convolution.all_input_nodes[1:], *statistics]
    is_fixed = len(convolution.all_input_nodes) > 1 and all(map(_is_constant, weights))
    given = arguments(convolution)  # a grouped one with a bias gets a slower kernel
    is_plain = is_half and is_fixed and not given["transposed"] and given["groups"] == 1
    # A refit must find the same layers for other weights.
    return is_plain and getattr(settings, "immutable_weights", True) and _keeps_its_digits(norm)


def _keeps_its_digits(norm: Node) -> bool:
    """In float16, the scaled weights of a channel can underflow, and they or its shift overflow."""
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
    held: torch.Tensor = operator.attrgetter(str(constant.target))(constant.graph.owning_module)
    return held.detach().float().cpu()


def _fold(norm: Node) -> None:
    convolution, gain, shift, mean, variance, _, eps = arguments(norm).values()
    x, weight, bias, *options = arguments(convolution).values()
    dtype, rank = value_of(weight).dtype, value_of(weight).dim()

    def wide(op: Any, *operands: Any) -> Node:
        widened = (cast(n, torch.float32) if isinstance(n, Node) else n for n in operands)
        return emit(convolution, op, *widened)

    scale = wide(aten.rsqrt.default, wide(aten.add.Tensor, variance, eps))
    scale = wide(aten.mul.Tensor, scale, gain) if gain else scale
    offset = wide(aten.sub.Tensor, bias, mean) if bias else wide(aten.neg.default, mean)
    offset = wide(aten.mul.Tensor, offset, scale)
    offset = wide(aten.add.Tensor, offset, shift) if shift else offset
    scaled = wide(aten.mul.Tensor, weight, reshaped(scale, -1, *[1] * (rank - 1)))
    operands = x, cast(scaled, dtype), cast(offset, dtype)
    folded = emit(convolution, convolution.target, *operands, *options)
    for result in norm.users:
        result.replace_all_uses_with(folded)
    erase_unread(norm)
    norm.graph.erase_node(convolution)


def lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Stock then folds the arithmetic on the weights into constants."""
    target, settings = (
        aten._native_batch_norm_legit_no_training.default,
        lowering_settings(args, kwargs),
    )
    for norm in gm.graph.find_nodes(op="call_function", target=target):
        if _can_fold(norm, settings):
            journal.note(__name__)
            with gm.graph.inserting_before(norm):
                _fold(norm)
    return inner(gm, *args, **kwargs)
