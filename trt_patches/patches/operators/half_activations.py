"""GELU and ELU in half precision, whose formulas subtract nearly equal numbers"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import current_net
from trt_patches.conversion.widening import kept_apart
from trt_patches.fx.epilogues import follows_a_convolution
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import packet_of, value_of
from trt_patches.network import HALVES, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt

PATCH = Patch(
    fault="In half precision, small negative results of GELU and ELU lose most of their digits, "
    "and a normalization after them magnifies the error.",
    fix="Computes them in float32, as PyTorch does.",
)

_CANCELLING = packets("gelu elu")


def _loses_digits(node: Node) -> bool:
    return packet_of(node) in _CANCELLING and value_of(node).dtype in HALVES


def _in_float32(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    if isinstance(args[0], torch.Tensor):  # a weight, which a refit must find as it is
        return convert(args)
    compilation.note(__name__)
    x = wrap(net := current_net("float32"), args[0])
    y = wrap(net, convert((x.cast(torch.float32).raw, *args[1:]))).cast(x.dtype)
    return (kept_apart(y) if y.rank > 1 and follows_a_convolution(node) else y).raw


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "only TensorRT-RTX's kernels have been read"


def install(edits: Edits) -> None:
    adapt(edits, _loses_digits, _in_float32)


def cases() -> list[Case]:
    def tail(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x) * 4096

    return [Case("the tail of GELU", tail, [(torch.rand(8, 64).half() - 4,)], needs_gpu=True)]
