"""Puts the result of a convolution or a product first in the sum or product that it feeds.

TensorRT-RTX makes one kernel of the two, and compiles it again for each new size. From the second
size on, it takes two such kernels that differ only in the order of those operands for the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import current_net
from trt_patches.fx.families import CONVOLUTIONS, joins_an_epilogue, packets
from trt_patches.fx.nodes import is_dynamic, packet_of, tensors_of
from trt_patches.network import wrap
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
    if joins_an_epilogue(node.target):
        return max((_claim(source, steps - 1) for source in node.all_input_nodes), default=0)
    return 0


def _claims(node: Node) -> list[int]:
    """Of both operands, if their order can matter."""
    pair = tensors_of(node.args)
    if node.target not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs or len(pair) != 2:
        return []
    alike = pair[0].dtype == pair[1].dtype and pair[0].is_floating_point()
    is_open = alike and any(is_dynamic(tuple(tensor.shape)) for tensor in pair)
    return [*map(_claim, node.all_input_nodes)] if is_open else []


def _call(inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
    node = interpreter.current_node()
    claims = _claims(node)
    if len(claims) == 2 and claims[1] and converts_by_stock(node):
        journal.note(__name__)
        first, second = args if claims[0] >= claims[1] else args[::-1]
        # Either may take the sum in. Two negations make the second a kernel of another kind.
        if all(claims) and target is aten.add.Tensor:
            second = wrap(current_net("order"), second).unary("NEG").unary("NEG").raw
        args = first, second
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
