"""Drops the work that only puts a tensor's own parts back together.

TensorRT drops it too, but if the result is an output, it then forgets that outputs are stored by
rows, and returns the elements in the order of the kernel before. PyTorch traces such a write for
every `x[a:b] += y`.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from trt_patches.fx.families import SPLITS
from trt_patches.fx.nodes import arguments, known_equal, packet_of, tensors_of, value_of
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, calls_of, rewrite, route
from trt_patches.upstream import aliasing

PATCH = Patch(
    fault="An output has its elements in the wrong order if it ends in a slice that is updated in "
    "place, or in a concatenation of one tensor's own parts.",
    fix="Drops the steps that change nothing.",
)

aten = torch.ops.aten
_READS: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_OPERAND_OF_A_COPY = {aten.clone.default: 0, aten.copy.default: 1}


def _uncopied(node: Any) -> Node:
    while (place := _OPERAND_OF_A_COPY.get(node.target)) is not None:
        ours, theirs = value_of(node), value_of(node.args[place])
        if not isinstance(theirs, Tensor) or ours.dtype != theirs.dtype:
            break
        if not known_equal(tuple(ours.shape), tuple(theirs.shape)):
            break
        node = node.args[place]
    found: Node = node
    return found


def _rewritten(node: Node) -> Node | None:
    """The tensor into which a write puts what was read from the same place."""
    whole, source, *place = arguments(node).values()
    read = _uncopied(source)
    is_same = read.target is _READS[node.target] and [whole, *place] == [*arguments(read).values()]
    return whole if is_same and not aliasing.allowed(node) else None


def _place_of(part: Node, axis: int) -> tuple[Node, Any] | None:
    """The tensor that it is cut from along that axis, and where it starts."""
    rank = value_of(part).dim()
    if part.target is operator.getitem and packet_of(split := part.all_input_nodes[0]) in SPLITS:
        before = sum(t.shape[axis] for t in tensors_of(split)[: value_of(part.args[1])])
        return (
            (split.all_input_nodes[0], before) if arguments(split)["dim"] % rank == axis else None
        )
    if part.target is not aten.slice.Tensor:
        return None
    whole, dim, start, _, step = arguments(part).values()
    start = 0 if start is None else value_of(start)
    if isinstance(start, int) and start < 0:
        start += value_of(whole).shape[axis]
    return (whole, start) if dim % rank == axis and step == 1 else None


def _rejoined(node: Node) -> Node | None:
    """The tensor of which a concatenation has all the parts, in order."""
    given = arguments(node)
    axis, length, wholes = given["dim"] % value_of(node).dim(), 0, set()
    for part in map(_uncopied, given["tensors"]):
        place = _place_of(part, axis) if value_of(part).dim() > axis else None
        if place is None or not known_equal(place[1], length):
            return None
        wholes.add(place[0])
        length += value_of(part).shape[axis]
    whole = wholes.pop()
    return whole if not wholes and known_equal(value_of(whole).shape[axis], length) else None


def _check(node: Node) -> Match | None:
    whole = tensors_of(node) and (_rewritten(node) if node.target in _READS else _rejoined(node))
    return Match(whole, any(user.op == "output" for user in node.users)) if whole else None


def _as_it_is(whole: Tensor, is_output: bool) -> Tensor:
    """An output must not share memory with another tensor."""
    return whole.clone() if is_output else whole


RULE = Rule(calls_of({*_READS, aten.cat.default}), _check, _as_it_is, Purpose.GUARD)


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


class _Rejoins(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(16, 16, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(self.convolution(x).relu().chunk(2, 1), 1)


def cases() -> list[Case]:
    sample = (torch.randn(2, 16, 8, 8).half(),)
    return [
        Case("the halves of a convolution, rejoined", _Rejoins().half(), [sample], needs_gpu=True)
    ]
