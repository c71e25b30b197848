"""Propagates NaN through maxima and minima of floats, which in TensorRT ignore it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.operands import as_tensor
from trt_patches.conversion.reducing import axes_of, dropped, keeping_nans
from trt_patches.conversion.register import Call, register
from trt_patches.fx.epilogues import follows_a_convolution
from trt_patches.fx.families import overloads, packets
from trt_patches.fx.nodes import arguments, makes_floats, packet_of
from trt_patches.network import Dim, Tensor, where
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch

PATCH = Patch(
    fault="`maximum`, `minimum`, `clamp`, `hardsigmoid`, `amax` and `amin` turn a NaN into a "
    "number, which hides it, and `sign` does the opposite. `cdist` and `pdist` with `p=0` or "
    "`p=inf` give other distances than PyTorch to a vector with a NaN.",
    fix="Returns NaN wherever PyTorch does, and runs those distances in PyTorch.",
)

Bound = Tensor | float | Dim | None
_DISTANCES = packets("_cdist_forward _pdist_forward")


def _picked(
    how: Callable[[Tensor, Tensor], Tensor], call: Call, a: Tensor, b: Tensor | float | Dim
) -> Tensor:
    first, second = a.cast(call.dtype), as_tensor(call.net, b, call.dtype)
    result = where(first.unary("ISNAN"), first, how(first, second))
    is_number = isinstance(b, Dim) or (not isinstance(b, Tensor) and not math.isnan(b))
    return result if is_number else where(second.unary("ISNAN"), second, result)


def _nan_or_zero(positive: Tensor) -> Tensor:
    """A ReLU keeps a NaN, and fits in a convolution's kernel, which a select would split in two."""
    return positive.unary("NEG").relu()


def clamp(call: Call, x: Tensor, min: Bound = None, max: Bound = None) -> Tensor:
    if _is_in_an_epilogue(call.node):
        positive = x.relu()
        above = positive if min == 0 else x if min is None else x.at_least(min)
        return (above if max is None else above.at_most(max)) + _nan_or_zero(positive)
    x = x if min is None else _picked(Tensor.at_least, call, x, min)
    return x if max is None else _picked(Tensor.at_most, call, x, max)


def hardsigmoid(call: Call, x: Tensor) -> Tensor:
    wide = x.cast(torch.float32)
    if _is_in_an_epilogue(call.node):
        return (wide + 3).at_least(0).at_most(6) / 6 + _nan_or_zero(wide.relu())
    return where(wide.unary("ISNAN"), wide, (wide + 3).at_least(0).at_most(6) / 6)


def sign(call: Call, x: Tensor) -> Tensor:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def _reduced(
    how: Callable[..., Tensor],
    call: Call,
    x: Tensor,
    dim: Sequence[int] = (),
    keepdim: bool = False,
) -> Tensor:
    axes = axes_of(x, dim)
    return dropped(keeping_nans(how, x, *axes), axes, keepdim)


def _is_in_an_epilogue(node: Node) -> bool:
    has_fixed_bounds = len(node.all_input_nodes) == 1 and not any(
        isinstance(bound, float) and math.isnan(bound) for bound in arguments(node).values()
    )
    return has_fixed_bounds and follows_a_convolution(node)


def _has_own_rule_for_nans(node: Node, settings: Any) -> str | None:
    """Whether such a distance skips a NaN depends on the operator, the norm and the device."""
    is_so = packet_of(node) in _DISTANCES and arguments(node)["p"] in (0, math.inf)
    return "TensorRT treats a NaN differently in this norm" if is_so else None


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _has_own_rule_for_nans)
    converters: dict[str, Callable[..., Tensor]] = {
        "maximum": functools.partial(_picked, Tensor.at_least),
        "minimum": functools.partial(_picked, Tensor.at_most),
        "clamp clamp.Tensor": clamp,
        "hardsigmoid": hardsigmoid,
        "sign": sign,
        "amax max": functools.partial(_reduced, Tensor.max),
        "amin min": functools.partial(_reduced, Tensor.min),
    }
    for names, converter in converters.items():
        for op in overloads(names):
            register(edits, op, converter, takes=makes_floats, any_volume=True)


def cases() -> list[Case]:
    x = torch.tensor([[1.0, math.nan], [-2, 3]])
    return [Case("a NaN through clamp and amax", lambda x: (x.clamp(min=0), x.amax(1)), [(x,)])]
