"""Attention scores with the digits of float32, from products that keep only those of TF32.

Each factor is cut into a head, which TF32 holds exactly, and a rest. Laid side by side along the
width, the parts make one attention add up `head * head + head * rest + rest * whole`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.attention import only_result, scale_of, shape_of
from trt_patches.fx.emit import cast, emit, erase_unread, number
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import is_dynamic, known_equal, packet_of, value_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.calls import lowering_settings
from trt_patches.upstream.partitioning import is_named_for_pytorch

PATCH = Patch(
    fault="On Hopper, TensorRT-RTX multiplies in TF32 even with `disable_tf32`, and attention "
    "makes an error of several percent of that where scores are large.",
    fix="With that option on that GPU, adds up each score from three products.",
    first="2.12",
)

aten = torch.ops.aten


def _head(x: Node) -> Node:
    return cast(cast(x, torch.bfloat16), torch.float32)


def _rest(x: Node) -> Node:
    return emit(x, aten.sub.Tensor, x, _head(x))


def _finite(x: Node) -> Node:
    """An infinity is all in the head."""
    is_finite = emit(x, aten.lt.Scalar, emit(x, aten.abs.default, x), math.inf)
    return emit(x, aten.where.self, is_finite, x, number(x, 0))


def _widen(node: Node, result: Node) -> None:
    given: tuple[Any, ...] = node.args
    q, k, v, *rest = given
    width, finite = int(shape_of(q)[-1]), _finite(k)
    scale: Any = node.kwargs.get("scale")
    q = emit(q, aten.mul.Tensor, q, scale_of(q, scale))
    parts = [_head(q), _head(q), _rest(q)], [_head(k), _rest(finite), finite], [v, v, v]
    wide = (emit(result, aten.cat.default, three, -1) for three in parts)
    new = emit(node, node.target, *wide, *rest, **node.kwargs | {"scale": 1.0})
    if result is not node:
        new = emit(result, operator.getitem, new, 0)
    new = emit(result, aten.slice.Tensor, new, value_of(result).dim() - 1, 0, width)
    new.meta["val"] = value_of(result)  # the model relies on its strides
    result.replace_all_uses_with(new)
    erase_unread(node)


def _is_in_float32(node: Node) -> bool:
    q, _, v = value_of(node.args[:3])
    is_plain = not is_dynamic(q.shape[-1]) and known_equal(q.shape[-1], v.shape[-1])
    return is_plain and q.dtype == torch.float32


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    settings = lowering_settings(args, kwargs)
    if settings and settings.disable_tf32 and upstream.always_takes_tf32():
        for node in [node for node in gm.graph.nodes if packet_of(node) in ATTENTION]:
            result = only_result(node)
            if result and _is_in_float32(node) and not is_named_for_pytorch(node, settings):
                journal.note(__name__)
                with gm.graph.inserting_before(node):
                    _widen(node, result)
    return inner(gm, *args, **kwargs)


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("post_lowering"), _lower)


def _is_near(case: Case, compile: Compile) -> str | None:
    """`verify` allows for TF32."""
    error = (compile(case)(*case.samples[0]) - case.model(*case.samples[0])).abs().max()
    return None if error < 5e-3 else f"it is off by {error:.2g}"


def cases() -> list[Case]:
    return [
        Case(
            "large scores with TF32 disabled",
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v),
            [tuple(torch.randn(2, 4, 256, 8) * size for size in (10, 10, 0.5))],
            options={"disable_tf32": True},
            needs_gpu=True,
            inspect=_is_near,
        )
    ]
