"""Gives a convolution's epilogue a copy of the convolution's own input.

TensorRT-RTX does the pointwise work after a convolution in the same kernel. Its general kernels for
dynamic sizes mix up their operands if one tensor is two of them. Negating twice is exact, and the
compiler keeps that in a kernel of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.emit import emit
from trt_patches.fx.families import CONVOLUTIONS, joins_an_epilogue
from trt_patches.fx.nodes import is_dynamic, packet_of, value_of
from trt_patches.patching import journal
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="With dynamic sizes, the first calls are wrong where a convolution's result is combined "
    "with its own input, as in `x + conv(x) * scale`.",
    fix="Combines it with a copy.",
)

aten = torch.ops.aten


def _epilogue(node: Node) -> Iterator[Node]:
    """It ends at a result that has several readers, since that must be stored."""
    while len(readers := [user for user in node.users if user.users]) == 1:
        node = readers[0]
        if not joins_an_epilogue(node.target):
            return
        yield node


def _lower(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    gm = inner(gm, *args, **kwargs)
    for convolution in [n for n in gm.graph.nodes if packet_of(n) in CONVOLUTIONS]:
        x = convolution.all_input_nodes[0]
        readers = [node for node in _epilogue(convolution) if x in node.all_input_nodes]
        if readers and is_dynamic(value_of(x).shape):
            journal.note(__name__)
            with gm.graph.inserting_before(readers[0]):
                same = emit(x, aten.neg.default, emit(x, aten.neg.default, x))
            for reader in readers:
                reader.replace_input_with(x, same)
    gm.recompile()
    return gm


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "this TensorRT has one kind of kernels"


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("post_lowering"), _lower)


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.blocks = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.scale, self.shift = (nn.Parameter(torch.rand(16, 1, 1) + 0.5) for _ in range(2))

    def forward(self, x: Tensor) -> Any:
        x = self.stem(x).relu()
        for block in self.blocks:
            x = (x + (block(x) * self.scale + self.shift)).relu()
        return x.amax((2, 3))


def cases() -> list[Case]:
    samples = [(torch.randn(batch, 3, 16, 16).half(),) for batch in (4, 2)]
    batch = ({0: torch.export.Dim("batch", min=2, max=8)},)
    return [Case("x + conv(x) * scale", _Residual().half(), samples, batch, needs_gpu=True)]
