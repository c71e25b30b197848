"""Attention over shapes that TensorRT's attention layer does not take."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.attention import can_be_spelled_out, spelled_out, summed_in_float32
from trt_patches.fx.families import ATTENTION, VIEWS
from trt_patches.fx.nodes import arguments, is_dynamic, known_equal, packet_of, tensors_of, value_of
from trt_patches.network import HALVES
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt, decompose_first, keep_in_pytorch
from trt_patches.upstream.pytorch import tree_leaves

PATCH = Patch(
    fault="Attention fails the build unless it has four axes, a static width, and values as "
    "wide as its keys. Two attentions that share a query can crash the builder, and through 2.14 a "
    "constant key in half precision gives wrong values. Constant values crash the converter. Its "
    "dropout is ignored.",
    fix="Gives it four axes of which the heads are static, pads narrow values, and pads heads in "
    "half precision to a multiple of 8. A shared query, a constant key or constant values get "
    "matrix products in place of the attention layer, and the rest runs in PyTorch.",
    symptoms=("Query tensor must be 4D",),
)


_ATTEND = torch.ops.aten.scaled_dot_product_attention.default


def _with_four_axes(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    ranks = {part.dim() for part in (query, key, value)}
    if min(ranks) >= 4 or max(ranks) > 4:
        return NotImplemented
    given: list[Any] = [query, key, value, attn_mask]
    parts: list[Any] = [t if t is None else t[(None,) * (4 - t.dim())] for t in given]
    if len(ranks) > 1:  # the layer does not broadcast
        axes = 1 if kwargs.get("enable_gqa") else 2
        lead = torch.broadcast_shapes(*(t.shape[:axes] for t in parts[:3]))
        parts[:3] = [t.expand(*lead, *t.shape[axes:]) for t in parts[:3]]
    result = _ATTEND(*parts, *args, **kwargs)
    return result.flatten(0, 4 - max(ranks))


def _with_one_batch_axis(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Attention within windows, as in Hiera, has more axes in front."""
    lead = query.shape[:-3]
    if len(lead) < 2 or not all(known_equal(part.shape[:-3], lead) for part in (key, value)):
        return NotImplemented
    if attn_mask is not None and attn_mask.dim() > 3:
        attn_mask = attn_mask.expand(*lead, *attn_mask.shape[-3:]).flatten(0, -4)
    parts = (part.flatten(0, -4) for part in (query, key, value))
    return _ATTEND(*parts, attn_mask, *args, **kwargs).unflatten(0, lead)


def _with_static_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Heads that hold a dynamic batch, as in Segment Anything, change places with a static one."""
    parts = query, key, value
    if any(part.dim() != 4 or not known_equal(part.shape[:2], query.shape[:2]) for part in parts):
        return NotImplemented
    if is_dynamic(query.shape[0]) or not is_dynamic(query.shape[1]):
        return NotImplemented
    mask = attn_mask
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].transpose(0, 1)
    return _ATTEND(*(x.transpose(0, 1) for x in parts), mask, *args, **kwargs).transpose(0, 1)


def _with_aligned_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """With a mask in half precision, the build can fail unless the width is a multiple of 8."""
    width = query.shape[-1]
    is_half = query.dtype in HALVES and attn_mask is not None and upstream.is_rtx()
    if not is_half or is_dynamic(width) or not width % 8 or not known_equal(width, value.shape[-1]):
        return NotImplemented
    padded = (F.pad(part, (0, -width % 8)) for part in (query, key, value))
    kwargs["scale"] = int(width) ** -0.5 if kwargs.get("scale") is None else kwargs["scale"]
    return _ATTEND(*padded, attn_mask, *args, **kwargs)[..., :width]


def _with_like_operands(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Narrow values are padded, and one head of keys for all queries is called a group."""
    if query.dim() != 4 or key.dim() != 4 or value.dim() != 4:
        return NotImplemented
    if is_dynamic([n for part in (query, key, value) for n in part.shape[1::2]]):
        return NotImplemented
    if (missing := key.shape[3] - value.shape[3]) > 0:
        return _ATTEND(query, key, F.pad(value, (0, missing)), *args, **kwargs)[..., :-missing]
    if query.shape[1] > key.shape[1] == value.shape[1] == 1 and not kwargs.get("enable_gqa"):
        return _ATTEND(query, key, value, *args, **kwargs | {"enable_gqa": True})
    return NotImplemented


def _beyond_the_layer(node: Node, settings: Any) -> str | None:
    if packet_of(node) not in ATTENTION or len(parts := tensors_of(node.args[:3])) < 3:
        return None
    if arguments(node)["dropout_p"]:
        return "it has dropout, which the attention layer would leave out"
    if any(part.dim() != 4 for part in parts):
        return "the attention layer takes four axes"
    if any(is_dynamic(part.shape[-1]) or is_dynamic(part.shape[1]) for part in parts):
        return "the number or the width of its heads is dynamic"
    alike = known_equal(parts[1].shape[-1], parts[2].shape[-1])
    return None if alike else "its values are not as wide as its keys"


def _trips_the_layer(node: Node) -> bool:
    faults = _shares_its_query, _has_a_fixed_key, _has_fixed_values
    return can_be_spelled_out(node) and any(has(node) for has in faults)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    compilation.note(__name__)
    return spelled_out(args, kwargs, summed_in_float32)


def _has_a_fixed_key(node: Node) -> bool:
    source: Any = node.args[1]
    while packet_of(source) in VIEWS and len(source.all_input_nodes) == 1:
        source = source.args[0]
    is_half = tensors_of(node.args[1])[0].dtype in HALVES
    return is_half and source.op == "get_attr" and upstream.does("folding of constant keys")


def _has_fixed_values(node: Node) -> bool:
    """The upstream converter passes them to the layer without adding them to the network."""
    values: Any = node.args[2]
    return bool(values.op == "get_attr")


def _shares_its_query(node: Node) -> bool:
    """With another attention. One layer beside the spelled-out form fails the build too."""
    others = (
        other for other in node.graph.nodes if packet_of(other) in ATTENTION and other is not node
    )
    return any(_is_same_view(other.args[0], node.args[0]) for other in others)


def _is_same_view(a: Any, b: Any) -> bool:
    """TensorRT merges views that are alike before it builds."""
    if a is b or packet_of(a) not in VIEWS or a.target != b.target:
        return a is b
    options = (tree_leaves(value_of(view.args[1:])) for view in (a, b))
    return known_equal(*options) and _is_same_view(a.args[0], b.args[0])


def install(edits: Edits) -> None:
    for step in (_with_four_axes, _with_one_batch_axis, _with_static_heads, _with_aligned_heads):
        decompose_first(edits, {_ATTEND: step})
    if not upstream.does("its own fallback for attention"):
        decompose_first(edits, {_ATTEND: _with_like_operands})
    keep_in_pytorch(edits, _beyond_the_layer)
    if upstream.is_rtx() or not upstream.does("its own fallback for attention"):
        adapt(edits, _trips_the_layer, _adapt)


def cases() -> list[Case]:
    return [
        Case(
            "attention without heads",
            lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
            [(torch.randn(2, 8, 32).half(),)],
        )
    ]
