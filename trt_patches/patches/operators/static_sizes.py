"""Static sizes for the operators whose upstream converters need them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches.conversion.static import with_static_sizes
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import packet_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt

PATCH = Patch(
    fault="A size that is static, but was written as -1 beside dynamic ones, makes convolution, "
    "pooling and batch norm crash.",
    fix="Gives TensorRT the size that PyTorch recorded.",
    symptoms=("Channel dim can't be dynamic for",),
)

_NEEDY = packets(
    "convolution max_pool2d max_pool3d avg_pool2d avg_pool3d _adaptive_avg_pool2d "
    "_adaptive_avg_pool3d _native_batch_norm_legit_no_training "
    "pixel_shuffle pixel_unshuffle _prelu_kernel topk sort roll glu reflection_pad1d "
    "reflection_pad2d replication_pad1d replication_pad2d"
)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    known = with_static_sizes("static", args[0], node.args[0])
    compilation.note(__name__, known is not args[0])
    return convert((known, *args[1:]))


def install(edits: Edits) -> None:
    adapt(edits, lambda node: packet_of(node) in _NEEDY, _adapt)


def _tokens_as_an_image(ids: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    image = x.view(*ids.shape, -1, 2).permute(0, 2, 1, 3)
    return F.conv2d(image, torch.ones(3, 2, 1, 1, device=x.device))


def cases() -> list[Case]:
    samples = [(x[..., 0].clone(), x.round()) for (x,) in grids()]
    return [Case("channels written as -1", _tokens_as_an_image, samples, batch_and_length() * 2)]
