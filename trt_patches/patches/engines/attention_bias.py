"""Lets PyTorch align the bias of attention that runs outside the engines."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.attention import only_result
from trt_patches.fx.nodes import arguments
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around

PATCH = Patch(
    fault="PyTorch pads the rows of an attention bias for its kernel. An engine that computes the "
    "bias drops that padding, so attention that runs in PyTorch raises at most lengths.",
    fix="Calls `scaled_dot_product_attention` there, which pads the bias again.",
    symptoms=("attn_bias is not correctly aligned",),
)

aten = torch.ops.aten
_KERNEL = aten._scaled_dot_product_efficient_attention.default


def _compile(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    compiled = inner(*args, **kwargs)
    for part in compiled.modules():
        if isinstance(part, GraphModule):
            calls = part.graph.find_nodes(op="call_function", target=_KERNEL)
            if any([*map(_call_the_operator, calls)]):
                compilation.note(__name__)
                part.recompile()
    return compiled


def _call_the_operator(kernel: Node) -> bool:
    given, result = arguments(kernel), only_result(kernel)
    if given["attn_bias"] is None or given["is_causal"] or result is None:
        return False
    result.target, result.args = aten.scaled_dot_product_attention.default, kernel.args[:4]
    result.kwargs = {"dropout_p": given["dropout_p"], "scale": given["scale"]}
    for unread in [*kernel.users, kernel]:
        kernel.graph.erase_node(unread)
    return True


def install(edits: Edits) -> None:
    around(edits, "compile_module", _compile)


def _attend(x: Tensor, bias: Tensor) -> Tensor:
    if not x.is_cuda:
        return F.scaled_dot_product_attention(x, x, x, bias * 2)
    result: Tensor = _KERNEL(x, x, x, F.pad(bias * 2, (0, 7))[..., :9], False)[0]
    return result


def cases() -> list[Case]:
    return [
        Case(
            "a bias from an engine",
            _attend,
            [(torch.randn(2, 2, 9, 16), torch.randn(2, 2, 9, 9))],
            options={"torch_executed_ops": {_KERNEL}},
            may_fall_back=True,
            needs_gpu=True,
        )
    ]
