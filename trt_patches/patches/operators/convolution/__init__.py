"""Convolutions that TensorRT's layers cannot do as they are."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from trt_patches import upstream
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import adapt, around, decompose_first, keep_in_pytorch, rewrite, route

from . import groups, kernel_cache, limits, padding, precision, transposed

PATCH = Patch(
    fault="A convolution crashes if its channels or its kernel are dynamic. A transposed one is "
    "wrong with more output padding than padding, and crashes with a computed 1-D kernel or, on "
    "TensorRT-RTX, in bfloat16 or with both a stride and a dilation. There it can also die at its "
    "first call if it has no stride or one position, and an image's patches are added up in "
    "float16. With dynamic sizes, two with as many groups but other weights, as in EfficientNet "
    "and ResNeSt, are wrong once warmed up. "
    "From 2.14, a dynamic amount of padding before one crashes.",
    fix="Pads afterwards, convolves plainly, works in float32, pads the channels, and leaves "
    "the rest of those to PyTorch.",
    symptoms=(
        "Channel dim can't be dynamic for convolution",
        "Number of output channels in deconvolution must be greater than 0",
        "'<' not supported between instances of 'Node' and 'int'",
    ),
)


def install(edits: Edits) -> None:
    convolution = torch.ops.aten.convolution.default
    decompose_first(edits, {convolution: transposed.decomposed})
    keep_in_pytorch(edits, limits.beyond_the_layer)
    if upstream.has("fuse_padding"):
        edits.intercept(upstream.hook("fuse_padding"), padding.fuse_padding)
    if upstream.is_rtx():
        adapt(edits, lambda node: node.target is convolution, precision.widen)
        rewrite(edits, route.GUARD, groups.RULE)
    if upstream.is_rtx() and upstream.has("choose_cache"):
        around(edits, "convert_module", kernel_cache.convert)
        edits.intercept(upstream.hook("choose_cache"), kernel_cache.choose_cache)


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
