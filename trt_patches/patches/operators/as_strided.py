"""aten.as_strided of a tensor that fills its memory, in any order of axes, or of a view of one"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, is_dynamic, known_equal, value_of
from trt_patches.network import Size, Tensor, iota, position_type, scalar, take
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import hint_of

PATCH = Patch(
    fault="It reads a permuted or sliced tensor as if it were contiguous, which is silently wrong. "
    "With dynamic shapes it runs in PyTorch, on a contiguous copy, which is wrong as well.",
    fix="Goes to the whole tensor, puts its axes in the order of memory, and gathers.",
)


def as_strided(
    call: Call,
    x: Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> Tensor:
    memory = x.permute(_memory_order(value_of(call.node.args[0]))).flatten()
    dtype = position_type(memory.shape[0])
    places = scalar(call.net, storage_offset if storage_offset is not None else 0, dtype)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True)):
        places = places + iota(call.net, count).cast(dtype).along(axis, len(size)) * step
    return take(memory, 0, places)


def _memory_order(x: torch.Tensor) -> list[int]:
    steps = [step if isinstance(step, int) else hint_of(step) or 0 for step in x.stride()]
    return sorted(range(x.dim()), key=lambda axis: -steps[axis])


def _is_dense(node: Node) -> bool:
    is_empty = any(known_equal(n, 0) for n in value_of(node).shape)
    return _fills_its_memory(value_of(node.args[0])) and not is_empty


def _fills_its_memory(x: torch.Tensor) -> bool:
    step: Any = 1
    for axis in reversed(_memory_order(x)):
        if not (known_equal(x.shape[axis], 1) or known_equal(x.stride(axis), step)):
            return False
        step = step * x.shape[axis]
    return known_equal(x.storage_offset(), 0)


def _on_whole_tensors(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """The strides count in the memory behind a view, of which an engine has only the view."""
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        given = arguments(node)
        whole = view = given["self"]
        while getattr(whole.target, "is_view", False):
            whole = whole.args[0]
        offset = given["storage_offset"]
        offset = value_of(view).storage_offset() if offset is None else offset
        if whole is not view and not _fills_its_memory(value_of(view)) and not is_dynamic(offset):
            offset = offset if isinstance(offset, Node) else int(offset)
            node.args, node.kwargs = (whole, given["size"], given["stride"], offset), {}
    return inner(gm, *args, **kwargs)


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.as_strided.default, as_strided, takes=_is_dense)
    edits.intercept(upstream.hook("post_lowering"), _on_whole_tensors)


def cases() -> list[Case]:
    return [
        Case(
            "as_strided of a transpose", lambda x: (x * 2).T.as_strided((3, 2), (1, 3)), rows()[:1]
        )
    ]
