"""Tells the attention layer how many query heads there are.

After `view(batch, length, -1, width)` with dynamic sizes TensorRT no longer knows, and then it
refuses keys whose number of heads it does know.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trt_patches import upstream
from trt_patches.fx.nodes import ATTENTION, packet_of, tensors_of
from trt_patches.patching.edits import Edits
from trt_patches.upstream import interpreter


def _call(inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
    node = interpreter.current_node()
    if packet_of(node) in ATTENTION and [len(part.shape) for part in args[:2]] == [4, 4]:
        query, key = args[:2]
        heads = tensors_of(node.args[0])[0].shape[1]
        if query.shape[1] < 0 < key.shape[1] and isinstance(heads, int):
            vague = interpreter.network(owner, f"{node.name}_heads").wrap(query)
            args = (vague.reshape((vague.shape[0], heads, *vague.shape[2:])).raw, *args[1:])
    return inner(owner, target, args, kwargs)


def install(edits: Edits) -> None:
    interpreter.observe(edits)
    edits.intercept(upstream.hook("interpreter").call_function, _call)
