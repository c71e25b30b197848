"""What an engine cannot hold. Each function gives the reason, or None."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.nodes import bounds, packet_of, tensors_of
from trt_patches.network import HELD, MAX_RANK
from trt_patches.upstream.pytorch import hint_of

MAX_VOLUME = 2**31 - 1


def unholdable(node: Node, settings: Any) -> str | None:
    # Torch-TensorRT rewrites complex tensors as real ones, and node metadata may lag behind.
    held = set(HELD) | {torch.complex64}
    if getattr(settings, "truncate_double", False):
        held.add(torch.float64)
    if not upstream.does("int8 as plain integers"):
        held.remove(torch.int8)
    if not upstream.binds_uint8(settings):
        held.remove(torch.uint8)
    results = tensors_of(node)
    if any(t.dtype == torch.uint8 for t in results) and any(u.op != "output" for u in node.users):
        return "an engine holds uint8 only at its inputs and outputs"
    for tensor in results + tensors_of((node.args, node.kwargs)):
        if tensor.dtype not in held:
            return f"an engine cannot hold {tensor.dtype}"
        if tensor.dim() > MAX_RANK:
            return f"an engine cannot hold more than {MAX_RANK} axes"
    return None


def too_large(node: Node) -> str | None:
    tensors = tensors_of((node, node.args, node.kwargs))
    if any(largest_volume(tensor.shape) > MAX_VOLUME for tensor in tensors):
        return "its positions could exceed int32"
    return None


def largest_volume(shape: Iterable[int | torch.SymInt]) -> float:
    return math.prod(map(largest_size, shape))


def largest_size(size: int | torch.SymInt) -> float:
    """The upper bound of a size, or the example's value if it has no upper bound.

    The profile's maximum is then only a guess, and a few such guesses multiply to more than any GPU
    holds. Positions are int64 wherever the profile allows more than int32 does.
    """
    low, high = bounds(size)
    return high if high < math.inf else hint_of(size) or max(low, 1)


def cannot_scan(node: Node, settings: Any) -> str | None:
    if not getattr(settings, "immutable_weights", True) and not upstream.refits_static_scans():
        return "TensorRT-RTX before 1.7 cannot refit an engine with a scan of a static length"
    return None


def unrankable(node: Node, settings: Any) -> str | None:
    if packet_of(node) not in (torch.ops.aten.sort, torch.ops.aten.topk):
        return None
    refused = any(x.dtype == torch.bool or not x.dim() for x in tensors_of(node.args[0]))
    return "the top-k layer takes neither booleans nor scalars" if refused else None
