"""Puts the result of a convolution or a product first in the sum or product that it feeds.

TensorRT-RTX makes one kernel of the two, and compiles it again for each new size. From the second
size on, it takes two such kernels that differ only in the order of those operands for the same.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.families import CONVOLUTIONS, packets
from trt_patches.fx.nodes import is_dynamic, packet_of, tensors_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream import interpreter
from trt_patches.upstream.registry import converts_by_stock

PATCH = Patch(
    fault="With dynamic sizes, an engine that has both `conv(x) + y` and `y + conv(x)` is right "
    "only for the first size that it is called with.",
    fix="Gives all such sums and products one order.",
)

aten = torch.ops.aten
_PRODUCTS = packets("linear matmul mm bmm addmm")
_ALSO_FUSED = {
    operator.getitem,
    *packets("_native_batch_norm_legit_no_training batch_norm view _reshape_copy _to_copy"),
}
_LONGEST = 8  # operators that are looked through


def _claim(node: Node, steps: int = _LONGEST) -> int:
    """How surely the operand comes from a kernel that will take in its reader: 0, 1 or 2."""
    if sum(packet_of(user) is not aten.sym_size for user in node.users) > 1 or not steps:
        return 0
    if packet_of(node) in CONVOLUTIONS:
        weights = tensors_of(node.args[1])  # with few channels it becomes a kernel of another kind
        return 2 if weights and weights[0].shape[1] % 8 == 0 else 1
    if packet_of(node) in _PRODUCTS:
        return 2
    if packet_of(node) in _ALSO_FUSED or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return max((_claim(source, steps - 1) for source in node.all_input_nodes), default=0)
    return 0


def _is_reversed(node: Node) -> bool:
    pair = tensors_of(node.args)
    if len(node.args) != 2 or len(pair) != 2 or node.kwargs:
        return False
    alike = pair[0].dtype == pair[1].dtype and pair[0].is_floating_point()
    if not alike or not any(is_dynamic(tuple(tensor.shape)) for tensor in pair):
        return False
    return _claim(node.all_input_nodes[-1]) > _claim(node.all_input_nodes[0])


def _call(inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
    node = interpreter.current_node()
    commutes = target in (aten.add.Tensor, aten.mul.Tensor)
    if commutes and _is_reversed(node) and converts_by_stock(node):
        journal.note(__name__)
        args = args[::-1]
    return inner(owner, target, args, kwargs)


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "standard TensorRT compiles its kernels once"


def install(edits: Edits) -> None:
    interpreter.observe(edits)
    edits.intercept(upstream.hook("interpreter").call_function, _call)


class _Residuals(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64)) for _ in range(4)
        )

    def forward(self, x: torch.Tensor) -> Any:
        x = self.layers[0](x).relu()
        x = (x + self.layers[1](x)).relu()
        x = (self.layers[2](x) + x).relu()
        return self.layers[3](x)


def cases() -> list[Case]:
    samples = [(torch.randn(n, 64, 8, 8).half(),) for n in (3, 1, 4)]
    batch = ({0: Dim("batch", min=1, max=4)},)
    return [Case("residuals in both orders", _Residuals().half(), samples, batch, needs_gpu=True)]
