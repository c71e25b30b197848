"""Static sizes that were written as -1. Those of attention have a patch of their own."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from trt_patches.fx.reshapes import spell_out, splits_heads
from trt_patches.patching.case import Case, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route

PATCH = Patch(
    fault="A size that is static, but was written as -1 beside dynamic ones, makes convolution, "
    "pooling and batch norm crash. A write to a KV cache after it can take milliseconds, however "
    "little it writes.",
    fix="Gives TensorRT the size that PyTorch recorded.",
    symptoms=("Channel dim can't be dynamic for",),
)


def _spell_out(gm: GraphModule) -> bool:
    return spell_out(node for node in gm.graph.nodes if not splits_heads(node))


def install(edits: Edits) -> None:
    rewrite(edits, route.NORMALIZE, Pass(_spell_out, Purpose.SPEED))


def _tokens_as_an_image(ids: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    image = x.view(*ids.shape, -1, 2).permute(0, 2, 1, 3)
    return F.conv2d(image, torch.ones(3, 2, 1, 1, device=x.device))


def cases() -> list[Case]:
    samples = [(x[..., 0].clone(), x.round()) for (x,) in grids()]
    return [Case("channels written as -1", _tokens_as_an_image, samples, batch_and_length() * 2)]
