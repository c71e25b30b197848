"""Static sizes for the attention layer, which needs its operands to agree on them."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from trt_patches.fx.reshapes import spell_out, splits_heads
from trt_patches.patching.case import Case, batch_and_length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route

PATCH = Patch(
    fault="With dynamic sizes, attention fails the build if a size of the query, key or value was "
    "written as -1, as the number of heads often is.",
    fix="Gives TensorRT the sizes that PyTorch recorded.",
    symptoms=("Key and Value must have the same shape",),
)


def _spell_out(gm: GraphModule) -> bool:
    return spell_out(filter(splits_heads, gm.graph.nodes))


def install(edits: Edits) -> None:
    rewrite(edits, route.NORMALIZE, Pass(_spell_out, Purpose.SPEED))


def _infer_heads(ids: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    query, key = (x.view(*ids.shape, heads, 32).transpose(1, 2) for heads in (-1, 4))
    return F.scaled_dot_product_attention(query, key, query, is_causal=True)


def cases() -> list[Case]:
    return [
        Case(
            "attention over -1 heads",
            _infer_heads,
            [(torch.randn(sizes), torch.randn(*sizes, 128).half()) for sizes in ((2, 7), (5, 3))],
            batch_and_length() * 2,
            {"use_fp32_acc": False},  # or there is no attention layer
        )
    ]
