"""Spells out the size that a dynamic reshape asks for with -1, where that size is static.

TensorRT-RTX sizes a kernel's grid by an upper bound of its result. It bounds the -1 in
`x.view(batch, length, -1, 64)` by the largest volume over the smallest length, and the kernels that
follow can then launch millions of thread blocks that have nothing to do.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.families import RESHAPES
from trt_patches.fx.nodes import is_dynamic, packet_of, value_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes

PATCH = Patch(
    fault="After a dynamic `view` with a -1, as for the heads of attention, a write to a KV cache "
    "can take milliseconds, however little it writes.",
    fix="Replaces the -1 by its value if that is static.",
)


def _static_value(node: Node) -> int | None:
    sizes = node.args[1] if packet_of(node) in RESHAPES else None
    if not isinstance(sizes, Sequence) or -1 not in sizes:
        return None
    shape = value_of(node).shape
    size = shape[sizes.index(-1)]
    return int(size) if is_dynamic(shape) and not is_dynamic(size) else None


def _spell_out(gm: GraphModule) -> bool:
    known = {node: size for node in gm.graph.nodes if (size := _static_value(node))}
    for node, size in known.items():
        node.update_arg(1, [size if each == -1 else each for each in node.args[1]])
    return bool(known)


def install(edits: Edits) -> None:
    rewrite(edits, route.NORMALIZE, Pass(_spell_out, Purpose.SPEED))


def _by_heads(x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], -1, 8).softmax(-1)


def _infers_nothing(case: Case, compile: Compile) -> str | None:
    is_inferred = any(map(_static_value, lowered_nodes(case, compile)))
    return "TensorRT must infer a static size" if is_inferred else None


def cases() -> list[Case]:
    samples = [(torch.randn(2, length, 32),) for length in (5, 9)]
    length = ({1: torch.export.Dim("length", min=2, max=64)},)
    return [Case("the number of heads", _by_heads, samples, length, inspect=_infers_nothing)]
