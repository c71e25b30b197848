"""Gives a convolution's epilogue a copy of the convolution's own input.

TensorRT-RTX does the pointwise work after a convolution in the same kernel. Its general kernels for
dynamic sizes mix up their operands if one tensor is two of them. Negating twice is exact, and the
compiler keeps that in a kernel of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from trt_patches import upstream
from trt_patches.fx.barriers import negated_twice
from trt_patches.fx.families import CONVOLUTIONS, joins_an_epilogue
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route

PATCH = Patch(
    fault="With dynamic sizes, the first calls are wrong where a convolution's result is combined "
    "with its own input, as in `x + conv(x) * scale`.",
    fix="Combines the result with a copy of the input.",
)


def _epilogue(node: Node) -> Iterator[Node]:
    """The pointwise nodes that are fused after a convolution.

    They end at a result that has several users, since that result must be stored.
    """
    while len(readers := [user for user in node.users if user.users]) == 1:
        node = readers[0]
        if not joins_an_epilogue(node.target):
            return
        yield node


def _check(convolution: Node) -> Match | None:
    x = convolution.all_input_nodes[0]
    readers = [node for node in _epilogue(convolution) if x in node.all_input_nodes]
    is_wrong = readers and is_dynamic(value_of(x).shape)
    return Match(x, replaces=x, readers=readers) if is_wrong else None


RULE = Rule(calls_of(CONVOLUTIONS), _check, negated_twice, Purpose.GUARD)


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "this TensorRT has one kind of kernels"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.blocks = nn.ModuleList(nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
        self.scale, self.shift = (nn.Parameter(torch.rand(16, 1, 1) + 0.5) for _ in range(2))

    def forward(self, x: Tensor) -> Any:
        x = self.stem(x).relu()
        for block in self.blocks:
            x = F.avg_pool2d(x, 2)  # `early_reads` copies what comes straight from a convolution
            x = (x + (block(x) * self.scale + self.shift)).relu()
        return x.amax((2, 3))


def cases() -> list[Case]:
    samples = [(torch.randn(batch, 3, 16, 16).half(),) for batch in (4, 2)]
    batch = ({0: torch.export.Dim("batch", min=2, max=8)},)
    return [Case("x + conv(x) * scale", _Residual().half(), samples, batch, needs_gpu=True)]
