"""Tells the attention layer how many query heads there are.

After `view(batch, length, -1, width)` with dynamic sizes TensorRT no longer knows, and then it
refuses keys whose number of heads it does know.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from trt_patches import upstream
from trt_patches.conversion.register import current_net
from trt_patches.fx.families import ATTENTION
from trt_patches.fx.nodes import packet_of, tensors_of
from trt_patches.network import wrap
from trt_patches.patching.case import Case, batch_and_length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream import interpreter

PATCH = Patch(
    fault="With dynamic sizes, attention fails the build if the query's number of heads was "
    "written as -1 and the key's was not, as in grouped-query models.",
    fix="Gives TensorRT the number that PyTorch recorded.",
    last="2.13",
)


def _call(inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
    node = interpreter.current_node()
    if packet_of(node) in ATTENTION and [len(part.shape) for part in args[:2]] == [4, 4]:
        query, key = args[:2]
        heads = tensors_of(node.args[0])[0].shape[1]
        if query.shape[1] < 0 < key.shape[1] and isinstance(heads, int):
            vague = wrap(current_net("heads"), query)
            args = (vague.reshape((vague.shape[0], heads, *vague.shape[2:])).raw, *args[1:])
    return inner(owner, target, args, kwargs)


def install(edits: Edits) -> None:
    interpreter.observe(edits)
    edits.intercept(upstream.hook("interpreter").call_function, _call)


def _infer_heads(ids: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    query, key = (x.view(*ids.shape, heads, 32).transpose(1, 2) for heads in (-1, 4))
    return F.scaled_dot_product_attention(query, key, key, is_causal=True)


def cases() -> list[Case]:
    return [
        Case(
            "attention over -1 heads",
            _infer_heads,
            [(torch.randn(sizes), torch.randn(*sizes, 128).half()) for sizes in ((2, 7), (5, 3))],
            batch_and_length() * 2,
        )
    ]
