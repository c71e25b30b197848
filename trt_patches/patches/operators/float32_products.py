"""Float32 matrix products and convolutions in full precision, where TF32 is always on."""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import current_net
from trt_patches.conversion.tf32 import must_avoid_tf32, parts_of, parts_of_weights
from trt_patches.fx.nodes import arguments, known_equal, tensors_of, value_of
from trt_patches.network import concat, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream import interpreter

PATCH = Patch(
    fault="On Hopper, TensorRT-RTX multiplies float32 matrices and convolves in TF32 even with "
    "`disable_tf32`.",
    fix="With that option on that GPU, computes each result as a sum of three TF32 products.",
)


class _Factor(NamedTuple):
    place: int  # among the arguments
    axis: int  # that is summed over
    groups: int = 1  # along that axis


def _factors(node: Node) -> tuple[_Factor, _Factor] | None:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name in ("mm", "bmm", "matmul", "addmm"):
        first = int(name == "addmm")
        is_matrix = value_of(node.args[first + 1]).dim() > 1
        return (_Factor(first, -1), _Factor(first + 1, -2)) if is_matrix else None
    if name == "linear":
        return _Factor(0, -1), _Factor(1, -1)
    if name not in ("convolution", "conv_asym_pad"):
        return None
    given = arguments(node)
    weight = _Factor(1, 0, given["groups"]) if given.get("transposed") else _Factor(1, 1)
    return _Factor(0, 1, given["groups"]), weight


def _tripled(operand: Any, factor: _Factor, is_left: bool) -> Any:
    if isinstance(operand, torch.Tensor):
        axis = factor.axis % operand.dim()
        weights = parts_of_weights(operand.detach().unflatten(axis, (factor.groups, -1)), is_left)
        return torch.cat(weights, axis + 1).flatten(axis, axis + 1)
    x = wrap(current_net("left" if is_left else "right"), operand)
    axis = factor.axis % x.rank
    if factor.groups == 1:
        return concat(parts_of(x, is_left), axis).raw
    grouped = x.unflatten(axis, factor.groups, x.shape[axis] // factor.groups)
    return concat(parts_of(grouped, is_left), axis + 1).flatten(axis, axis + 2).raw


def _is_summed(node: Node, left: _Factor) -> bool:
    """With a single term, as in an outer product or a depthwise convolution, it is exact."""
    return not known_equal(value_of(node.args[left.place]).shape[left.axis], left.groups)


def _is_float32(node: Node) -> bool:
    is_wide = [tensor.dtype for tensor in tensors_of(node)] == [torch.float32]
    settings = interpreter.current().compilation_settings
    return is_wide and bool(tensors_of(node.args)) and must_avoid_tf32(settings)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    if not (factors := _factors(node)):
        return convert(args)
    are_plain = all(args[factor.place].dtype in (trt.float32, torch.float32) for factor in factors)
    if are_plain and _is_summed(node, factors[0]):
        compilation.note(__name__)
        args = list(args)
        for factor in factors:
            args[factor.place] = _tripled(args[factor.place], factor, factor is factors[0])
    return convert(args)


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "this TensorRT heeds the option"


def install(edits: Edits) -> None:
    adapt(edits, _is_float32, _adapt)


def _is_near(case: Case, compile: Compile) -> str | None:
    """Checks the error directly, since `verify` would tolerate TF32."""
    exact = case.model(*(x.double() for x in case.samples[0]))
    error = (compile(case)(*case.samples[0]) - exact).abs().max()
    return None if error < 1e-3 else f"it is off by {error:.2g}"


def cases() -> list[Case]:
    return [
        Case(
            "a linear layer with TF32 disabled",
            F.linear,
            [(torch.randn(128, 256), torch.randn(128, 256))],
            options={"disable_tf32": True},
            needs_gpu=True,
            inspect=_is_near,
        )
    ]
