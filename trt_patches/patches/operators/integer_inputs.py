"""PyTorch's rule for pointwise operators that promote integers and booleans to floats."""

from __future__ import annotations

from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches.conversion.operands import engine_dtype
from trt_patches.conversion.register import current_net
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import packet_of, tensors_of, value_of
from trt_patches.network import HELD, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream.registry import converts_by_stock

PATCH = Patch(
    fault="`sin`, `sqrt`, `sigmoid` and similar operators fail the build for integers and "
    "booleans. So does arithmetic on floats with an integer beyond int32, as in `x / 2**32`.",
    fix="Casts such operands to floats first.",
    symptoms=(
        "input has type Int64 but must have type Float, Half, BFloat16",
        "value cannot be converted to type int32 without overflow",
    ),
)

_NOT_PROMOTING = packets("where masked_fill clone")


def _promotes(node: Node) -> bool:
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (
        pointwise
        and packet_of(node) not in _NOT_PROMOTING
        and torch.is_tensor(node.meta.get("val"))
    )


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    dtype, net = engine_dtype(value_of(node).dtype), current_net("promote")

    def promoted(source: Any, operand: Any) -> Any:
        recorded = value_of(source)
        if not isinstance(recorded, torch.Tensor) or recorded.is_floating_point():
            return operand
        if isinstance(operand, trt.ITensor):
            return wrap(net, operand).cast(dtype).raw
        return operand.to(dtype) if isinstance(operand, torch.Tensor) else operand

    mixed = not all(tensor.is_floating_point() for tensor in tensors_of(node.args))
    if mixed and dtype.is_floating_point and dtype in HELD and converts_by_stock(node):
        compilation.note(__name__)
        args = tuple(map(promoted, node.args, args))
    return convert(args)


def _is_beyond_int32(operand: Any) -> bool:
    return isinstance(operand, int) and not -(2**31) <= operand < 2**31


def _has_a_long_number(node: Node) -> bool:
    """Whether it computes in floats with an integer that upstream would first make an int32."""
    if not any(map(_is_beyond_int32, node.args)):
        return False
    has_floats = any(x.is_floating_point() for x in tensors_of((node, node.args)))
    return has_floats and (_promotes(node) or packet_of(node) is torch.ops.aten.full)


def _with_floats(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    compilation.note(__name__)
    return convert([float(x) if _is_beyond_int32(x) else x for x in args])


def install(edits: Edits) -> None:
    adapt(edits, _has_a_long_number, _with_floats)
    adapt(edits, _promotes, _adapt)


def cases() -> list[Case]:
    return [Case("sine of integers", lambda x: x.sin() + (x > 1).exp(), [(torch.arange(4),)])]
