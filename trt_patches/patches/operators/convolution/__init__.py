"""Convolutions that TensorRT's layers cannot do as they are."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.fallback import keep_in_pytorch
from trt_patches.conversion.widening import in_float32
from trt_patches.fx.nodes import is_dynamic, tensors_of, value_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream import interpreter
from trt_patches.upstream.calls import lowering_settings
from trt_patches.upstream.partitioning import is_named_for_pytorch
from trt_patches.upstream.registry import decompose_first

from . import kernel_cache
from .groups import tell_apart
from .transposed import decomposed

PATCH = Patch(
    fault="A convolution crashes if its channels or its kernel are dynamic. A transposed one is "
    "wrong with more output padding than padding, and crashes with a computed 1-D kernel or, on "
    "TensorRT-RTX, in bfloat16 or with both a stride and a dilation. There it can also die at its "
    "first call if it has no stride or one position, and an image's patches are added up in "
    "float16. With dynamic sizes, two with as many groups but other weights, as in EfficientNet "
    "and ResNeSt, are wrong once warmed up. "
    "From 2.14, a dynamic amount of padding before one crashes.",
    fix="Pads afterwards, convolves plainly, works in float32, adds idle groups, and leaves the "
    "rest of those to PyTorch.",
    symptoms=(
        "Channel dim can't be dynamic for convolution",
        "Number of output channels in deconvolution must be greater than 0",
        "'<' not supported between instances of 'Node' and 'int'",
    ),
)

aten = torch.ops.aten


def _beyond_the_layer(node: Node, settings: Any) -> str | None:
    if node.target is not aten.convolution.default or len(tensors_of(node.args[:2])) < 2:
        return None
    x, weight, _, stride, padding, dilation, transposed, extra, _ = value_of(node.args)
    if is_dynamic([x.shape[1], *weight.shape, *stride, *padding, *dilation, *extra]):
        return "its channels or its kernel are dynamic"
    if not x.is_floating_point():
        return "it convolves integers"
    rank = x.dim() - 2
    if transposed and any(len(option) != rank for option in (stride, padding, dilation, extra)):
        return "one number stands for several axes"
    if transposed and upstream.is_rtx() and max(stride) > 1 and max(dilation) > 1:
        return "TensorRT-RTX has no transposed kernel with both a stride and a dilation"
    computed = node.all_input_nodes[1].op != "get_attr" if len(node.all_input_nodes) > 1 else True
    return "its 1-D kernel is computed" if transposed and rank == 1 and computed else None


def _needs_float32(x: Any, weight: Any, _: Any, stride: Any, *rest: Any) -> bool:
    """TensorRT-RTX has no transposed layer for bfloat16, and adds up an image's patches in float16.

    Those have hundreds of terms, and are a small part of a model's work.
    """
    if rest[2]:
        return bool(x.dtype == trt.bfloat16)
    _, channels, *window = weight.shape
    is_cheap = rest[4] == 1 or window == list(stride)  # not so a sliding depthwise one
    is_patch = channels <= 4 and is_cheap and math.prod(window) >= 64
    return is_patch and isinstance(weight, torch.Tensor) and x.dtype == trt.float16


def _in_float32(inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
    if target is not aten.convolution.default or not _needs_float32(*args):
        return inner(owner, target, args, kwargs)
    journal.note(__name__)
    return in_float32(lambda wide: inner(owner, target, wide, kwargs), args)


def _must_stay_apart(pad: Node, settings: Any) -> bool:
    """The joint operator takes fixed amounts, and is never left to PyTorch."""
    convolutions = [user for user in pad.users if user.target is aten.convolution.default]
    left = (
        _beyond_the_layer(c, settings) or is_named_for_pytorch(c, settings) for c in convolutions
    )
    return bool(convolutions) and (len(pad.all_input_nodes) > 1 or any(left))


def _fuse_padding(inner: Callable[..., Any], gm: GraphModule, settings: Any) -> Any:
    """The pass passes over padding that has a second reader."""
    pads = gm.graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default)
    apart = [pad for pad in pads if _must_stay_apart(pad, settings)]
    if not apart:
        return inner(gm, settings)
    journal.note(__name__)
    output = gm.graph.output_node()
    output.args = (*output.args, apart)
    gm = inner(gm, settings)
    output.args = output.args[:-1]
    gm.recompile()
    return gm


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    settings = lowering_settings(args, kwargs)
    converted = [
        node
        for node in gm.graph.find_nodes(op="call_function", target=aten.convolution.default)
        if len(tensors_of(node.args[:2])) == 2
        and not (_beyond_the_layer(node, settings) or is_named_for_pytorch(node, settings))
    ]
    journal.note(__name__, tell_apart(converted))
    return inner(gm, *args, **kwargs)


def install(edits: Edits) -> None:
    if upstream.has("fuse_padding"):
        edits.intercept(upstream.hook("fuse_padding"), _fuse_padding)
    if upstream.is_rtx():
        interpreter.observe(edits)
        edits.intercept(upstream.hook("interpreter").call_function, _in_float32)
        edits.intercept(upstream.hook("post_lowering"), _lower)
    if upstream.is_rtx() and upstream.has("choose_cache"):
        edits.intercept(upstream.hook("convert_module"), kernel_cache.convert)
        edits.intercept(upstream.hook("choose_cache"), kernel_cache.choose_cache)
    decompose_first(edits, {aten.convolution.default: decomposed})
    keep_in_pytorch(edits, _beyond_the_layer)


def cases() -> list[Case]:
    samples = [(torch.randn(1, n, 6, 6), torch.randn(2, n, 3, 3)) for n in (3, 5)]
    channels = ({1: torch.export.Dim("channels", min=2, max=8)},) * 2
    return [
        Case(
            "dynamic channels",
            lambda x, w: F.conv2d(x, w) * 2,
            samples,
            channels,
            may_fall_back=True,
        )
    ]
