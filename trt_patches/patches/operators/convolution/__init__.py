"""Convolutions that TensorRT's layers cannot do as they are."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from trt_patches import upstream
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import adapt, around, decompose_first, keep_in_pytorch, rewrite, route

from . import addends, group_width, groups, kernel_cache, limits, padding, precision, transposed

PATCH = Patch(
    fault="A convolution crashes if its channels or its kernel are dynamic. A transposed "
    "convolution is wrong with more output padding than padding, and crashes with a computed 1-D "
    "kernel or, on TensorRT-RTX, in bfloat16 or with both a stride and a dilation. On TensorRT-RTX "
    "it can also crash at its first call if its stride or its input length is 1, or leave holes if "
    "it has groups, and patch-embedding convolutions accumulate in fp16. With dynamic sizes, two "
    "convolutions with the same number of groups but different weight shapes, as in EfficientNet "
    "and ResNeSt, are wrong once warmed up, and so are groups of a few channels, as in RegNet. "
    "From 2.14, a dynamic amount of padding before a convolution crashes. Adding a number to a "
    "dynamic 1-D convolution fails the build, and adding one number for each sample to any "
    "convolution reads beyond those numbers.",
    fix="Applies output padding as a separate step, replaces a transposed convolution by a regular "
    "one where they are equivalent, computes the bf16 and patch-embedding cases in float32, "
    "widens groups of a few channels, pads the channels so that the group counts differ, and keeps "
    "those additions out of the kernel. The remaining cases fall back to PyTorch.",
    symptoms=(
        "CHECK(nbdims_bias == 4 || nbdims_bias == 5) failed",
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
        rewrite(edits, route.GUARD, group_width.RULE)
        rewrite(edits, route.GUARD, groups.RULE)
        rewrite(edits, route.GUARD, *addends.RULES)
        around(edits, "convert_module", kernel_cache.convert)
    if upstream.is_rtx() and upstream.has("choose_cache"):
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
