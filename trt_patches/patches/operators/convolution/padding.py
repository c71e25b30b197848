"""Padding that Torch-TensorRT must not fuse into the convolution after it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches.patching import compilation

from .limits import runs_in_pytorch

aten = torch.ops.aten


def _must_stay_apart(pad: Node, settings: Any) -> bool:
    """The fused operator takes only static padding, and never falls back to PyTorch."""
    convolutions = [user for user in pad.users if user.target is aten.convolution.default]
    left = (runs_in_pytorch(convolution, settings) for convolution in convolutions)
    return bool(convolutions) and (len(pad.all_input_nodes) > 1 or any(left))


def fuse_padding(inner: Callable[..., Any], gm: GraphModule, settings: Any) -> Any:
    """The upstream pass skips padding that has a second user."""
    pads = gm.graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default)
    apart = [pad for pad in pads if _must_stay_apart(pad, settings)]
    if not apart:
        return inner(gm, settings)
    compilation.note(__name__)
    output = gm.graph.output_node()
    output.args = (*output.args, apart)
    gm = inner(gm, settings)
    output.args = output.args[:-1]
    gm.recompile()
    return gm
