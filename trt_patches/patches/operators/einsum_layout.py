"""Permutations of a product with axes of size 1, of which `einsum` leaves one for each sum."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.fx.families import MATRIX_PRODUCTS, REARRANGEMENTS
from trt_patches.fx.nodes import is_dynamic, known_equal, packet_of, value_of
from trt_patches.network import Tensor, same
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="Where several `einsum` calls project one tensor of dynamic size, as in XLNet, TensorRT "
    "stores their results transposed and reads them as if it had not. With static sizes, "
    "arithmetic on the result of a batched `einsum`, or of attention with one head, can crash "
    "TensorRT-RTX's builder.",
    fix="Permutes a product's result without its axes of size 1.",
)

_KEPT = "trt_patches_kept"  # in a permutation's meta


def permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [axis % x.rank for axis in dims if not same(x.shape[axis], 1)]
    kept, shape = sorted(order), [x.shape[axis] for axis in dims]
    if order != kept:
        x = x.reshape([x.shape[axis] for axis in kept]).permute([*map(kept.index, order)])
    return x.reshape(shape)


def _views_a_product(node: Node) -> bool:
    if packet_of(node) in REARRANGEMENTS:
        return _views_a_product(node.all_input_nodes[0])
    return packet_of(node) in MATRIX_PRODUCTS


def _moves_only_unit_axes(node: Node) -> bool:
    """As where attention with one head merges its heads."""
    shape, dims = value_of(node.args[0]).shape, value_of(node.args[1])
    order = [axis % len(shape) for axis in dims if shape[axis] != 1]
    return order == sorted(order)


def _has_a_filler(node: Node) -> bool:
    if _KEPT in node.meta or not _views_a_product(node) or (x := value_of(node)) is None:
        return False
    if not is_dynamic(tuple(x.shape)):  # `einsum` moves the axes of its sums to the end
        return upstream.is_rtx() and (x.shape[-1:] == (1,) or _moves_only_unit_axes(node))
    has_one = any(known_equal(size, 1) for size in x.shape)
    return has_one and upstream.does("transposed storage of products")


def _split_heads(inner: Callable[..., Node], *args: Any) -> Node:
    """From 2.15, upstream keeps a batch of 1 apart on purpose.

    TensorRT 11.3 and 11.4 are wrong otherwise.
    """
    merged = inner(*args)
    merged.all_input_nodes[0].meta[_KEPT] = True
    return merged


def not_needed() -> str | None:
    is_needed = upstream.is_rtx() or upstream.does("transposed storage of products")
    return None if is_needed else "this TensorRT reads them right"


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.permute.default, permute, takes=_has_a_filler)
    if upstream.has("split_heads"):
        edits.intercept(upstream.hook("split_heads"), _split_heads)


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3, 64, 4, 16) / 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (torch.einsum("ibh,hnd->ibnd", x, weight) for weight in self.weights)
        return torch.einsum("bnij,jbnd->ibnd", torch.einsum("ibnd,jbnd->bnij", q, k).softmax(3), v)


def cases() -> list[Case]:
    samples = [(torch.randn(n, 3, 64).half(),) for n in (24, 7)]
    length = ({0: Dim.DYNAMIC(max=64)},)
    return [
        Case("attention by einsum", _Attention().half(), samples, length, needs_gpu=True),
        Case(
            "scaled scores by einsum",
            lambda x: torch.einsum("bid,bjd->bij", x, x) / 8,
            [(torch.randn(2, 32, 64).half(),)],
            is_fatal=True,
        ),
    ]
