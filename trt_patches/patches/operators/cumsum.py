"""aten.cumsum"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches.conversion.limits import cannot_scan
from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import arguments, example_size, tensors_of, value_of
from trt_patches.network import Tensor, accumulator
from trt_patches.network.scan import running_sum, scan
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Through 2.14 `cumsum` is a float32 loop, which is inexact, returns the wrong type and "
    "is slow. On 2.15 the input is not rounded to `dtype` first, and long rows and other axes are "
    "slow.",
    fix="Uses TensorRT's cumulative layer in PyTorch's types. Long rows are scanned in blocks, "
    "other axes are transposed first, and small tensors use plain sums.",
    symptoms=("IndexError: Out of bounds",),
    reports=(
        "https://github.com/pytorch/TensorRT/pull/4706",
        "https://github.com/pytorch/TensorRT/pull/4511",
    ),
)


def cumsum(call: Call, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.cast(call.dtype)
    if not x.rank:
        return x
    x = x.cast(accumulator(call.dtype))
    if cannot_scan(call.node, call.settings):  # the faster forms scan blocks of a static length
        return scan(x, dim % x.rank)
    return running_sum(x, dim % x.rank, _is_fanned_out(call.node))


def _is_fanned_out(node: Node) -> bool:
    """Whether anything that is computed from the node is larger than it."""
    size = max(map(example_size, tensors_of(node)))
    seen, waiting = {node}, [node]
    while waiting:
        for user in waiting.pop().users.keys() - seen:
            if user.op != "output" and any(example_size(t) > size for t in tensors_of(user)):
                return True
            seen.add(user)
            waiting.append(user)
    return False


def _declines(node: Node, settings: Any) -> str | None:
    x, dim = value_of(node.args[0]), arguments(node)["dim"]
    return None if x.dim() and not isinstance(x.shape[dim], int) else cannot_scan(node, settings)


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.cumsum.default, cumsum, _declines)


def cases() -> list[Case]:
    return [
        Case("cumsum of large integers", lambda x: x.cumsum(0), [(torch.tensor([2**40, 1, 1]),)]),
        Case(
            "cumsum to a narrower dtype",
            lambda x: x.cumsum(0, dtype=torch.float16)[1:],
            [(torch.tensor([1000.2, -1000.0]),)],
        ),
        Case("cumsum of a scalar", lambda x: x.sum().cumsum(0), rows()[:1]),
    ]
