"""Adds a bias without repeating it to the full size first."""

from __future__ import annotations

from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import current_net
from trt_patches.fx.families import MATRIX_PRODUCTS
from trt_patches.fx.nodes import maker_of, packet_of, tensors_of, value_of
from trt_patches.network import wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream.registry import converts_by_stock

PATCH = Patch(
    fault="Under torch.compile every weight is an input of the engine, and each bias is copied to "
    "the size of its layer's result by a kernel of its own. With static sizes, a constant bias "
    "of `addmm` or after `matmul` is repeated too, which fails the build of GPT-2's attention.",
    fix="Lets the addition broadcast the bias.",
    symptoms=("should be equal to non-opaque payload size",),
)


def _adds_a_vector(node: Node) -> bool:
    if node.target not in (torch.ops.aten.add.Tensor, torch.ops.aten.addmm.default):
        return False
    ranks = [t.dim() for t in tensors_of(node.args) if t.is_floating_point()]
    return len(ranks) == len(node.args) and min(ranks) == 1 < max(ranks) and converts_by_stock(node)


def _ends_a_product(node: Node) -> bool:
    makers = (packet_of(maker_of(term)) for term in node.all_input_nodes)
    return node.target is torch.ops.aten.addmm.default or not MATRIX_PRODUCTS.isdisjoint(makers)


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    if _ends_a_product(node) and any(isinstance(x, torch.Tensor) and x.dim() == 1 for x in args):
        compilation.note(__name__)
        axes = (None,) * (value_of(node).dim() - 1)
        return convert(
            [x[axes] if isinstance(x, torch.Tensor) and x.dim() == 1 else x for x in args]
        )
    if not all(isinstance(x, trt.ITensor) and min(x.shape) > 0 for x in args):
        return convert(args)
    compilation.note(__name__)
    net, rank = current_net("bias"), max(len(x.shape) for x in args)
    return convert([wrap(net, x).with_rank(rank).raw for x in args])


def install(edits: Edits) -> None:
    adapt(edits, _adds_a_vector, _adapt)


def _repeats_nothing(case: Case, compile: Compile) -> str | None:
    repeats = []

    def watch(inner: Any, *args: Any) -> Any:
        repeats.append(args)
        return inner(*args)

    with Edits() as edits:
        edits.intercept(upstream.hook("broadcast"), watch)
        compile(case)
    return "the bias is repeated" if repeats else None


def cases() -> list[Case]:
    samples = [(torch.randn(4, 8), torch.randn(8))]
    return [Case("a bias that is an input", torch.add, samples, inspect=_repeats_nothing)]
