"""aten.as_strided of a tensor that is dense in memory, in any order of axes, or of a view of one"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.register import Call, register
from trt_patches.errors import PatchError
from trt_patches.fx.nodes import arguments, describe, is_dynamic, known_equal, tensors_of, value_of
from trt_patches.network import Size, Tensor, iota, position_type, scalar, take
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import (
    Match,
    Purpose,
    Rule,
    calls_of,
    keep_in_pytorch,
    leave_to_pytorch,
    rewrite,
    route,
)
from trt_patches.upstream.pytorch import hint_of

PATCH = Patch(
    fault="`as_strided` reads a permuted or sliced tensor as if it were contiguous, which is "
    "silently wrong. With dynamic shapes it runs in PyTorch, on a contiguous copy, which is wrong "
    "as well.",
    fix="Gathers from the base tensor, with its axes put in memory order. A view for which that "
    "cannot be done stays in PyTorch.",
)


_NEEDS_MEMORY = "as_strided reads the memory around a view, which an engine does not have"


def as_strided(
    call: Call,
    x: Tensor,
    size: Sequence[Size],
    stride: Sequence[Size],
    storage_offset: Size | None = None,
) -> Tensor:
    memory = x.flatten()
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


def _check(node: Node) -> Match | None:
    """The strides refer to the storage behind a view, but an engine has only the view itself."""
    given = arguments(node)
    whole = view = given["self"]
    while getattr(whole.target, "is_view", False):
        whole = whole.args[0]
    offset = given["storage_offset"]
    offset = value_of(view).storage_offset() if offset is None else offset
    if _fills_its_memory(value_of(view)):
        whole = view
    elif is_dynamic(offset):
        _keep_views(view, whole)
        return None
    offset = offset if isinstance(offset, Node) else int(offset)
    return Match(whole, given["size"], given["stride"], offset)


def _on_the_whole(x: torch.Tensor, size: Any, stride: Any, offset: Any) -> torch.Tensor:
    """The memory becomes a vector, so that no later pass changes it by changing a layout."""
    memory = x.permute(_memory_order(x)).reshape(-1) if _fills_its_memory(x) else x
    return memory.as_strided(size, stride, offset)


RULE = Rule(calls_of({torch.ops.aten.as_strided.default}), _check, _on_the_whole, Purpose.REQUIRED)


def _keep_views(view: Node, whole: Node) -> None:
    """Only PyTorch's own views know where they start. An engine would return `whole` row-major."""
    if whole.op != "placeholder" and _memory_order(value_of(whole)) != [
        *range(value_of(whole).dim())
    ]:
        raise PatchError(
            f"trt_patches: as_strided reads {describe(view)}, which starts at a dynamic place in a "
            "permuted tensor. Call it on the whole tensor"
        )
    while view is not whole:
        leave_to_pytorch([view], _NEEDS_MEMORY)
        view = view.all_input_nodes[0]


def _needs_real_memory(node: Node, settings: Any) -> str | None:
    is_ours = node.target is torch.ops.aten.as_strided.default and tensors_of(node.args[0])
    return _NEEDS_MEMORY if is_ours and not _fills_its_memory(value_of(node.args[0])) else None


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.as_strided.default, as_strided, takes=_is_dense)
    keep_in_pytorch(edits, _needs_real_memory)
    rewrite(edits, route.NORMALIZE, RULE)


def cases() -> list[Case]:
    return [
        Case(
            "as_strided of a transpose", lambda x: (x * 2).T.as_strided((3, 2), (1, 3)), rows()[:1]
        )
    ]
