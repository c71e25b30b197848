"""Accumulates fp16 products, convolutions and attention in float32, as PyTorch does."""

from __future__ import annotations

import math
from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.attention import (
    Product,
    can_be_spelled_out,
    has_a_misread_mask,
    spelled_out,
    summed_in_float32,
)
from trt_patches.conversion.widening import in_float32, product_in_float32
from trt_patches.fx.families import MATRIX_PRODUCTS, multiplies_matrices
from trt_patches.fx.nodes import (
    arguments,
    factors_of,
    is_a_convolution,
    is_dynamic,
    known_equal,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import (
    Convert,
    Pass,
    Purpose,
    adapt,
    keep_in_pytorch,
    rewrite,
    route,
    set_defaults,
)
from trt_patches.upstream import entries, interpreter

PATCH = Patch(
    fault="Matrix products, convolutions and attention in fp16 accumulate in fp16, which gives two "
    "to eight times eager's error.",
    fix="Turns `use_fp32_acc` on unless you set it or the model is quantized. On TensorRT-RTX the "
    "option also covers attention, and convolutions that sum more than 512 terms. On 1.4 with "
    "Hopper, which ignores the option, linear layers of that length run in TF32.",
)

aten = torch.ops.aten
# None counts as False until lowering is over. True would upcast all of a decomposed attention.
_UNSAID = {"use_fp32_acc": None}
# The most terms that may be accumulated in fp16. Tensor cores add 16 at a time exactly, so
# short sums lose little.
_MOST_HALF_TERMS = 512


def _choose(gm: GraphModule) -> None:
    """A cast between a dequantizer and its product would cost it the quantized kernel."""
    settings = compilation.lowering().settings
    if settings.use_fp32_acc is None:
        settings.use_fp32_acc = not any("quantize" in str(node.target) for node in gm.graph.nodes)
        halves = (node for node in gm.graph.nodes if _is_half(node))
        compilation.note(__name__, any(multiplies_matrices(node.target) for node in halves))


def _is_half(node: Node) -> bool:
    return [tensor.dtype for tensor in tensors_of(node)[:1]] == [torch.float16]


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    if interpreter.current().compilation_settings.use_fp32_acc:
        if _is_a_long_convolution(node) and args[0].dtype == trt.float16:
            # No float16 kernel adds up in float32, but TF32 holds every float16 exactly.
            return in_float32(convert, args)
        if _is_a_long_linear_layer(node) and upstream.ignores_casts_around_products():
            return product_in_float32(node, args, kwargs)
        if can_be_spelled_out(node) and _has_rows(node):
            return spelled_out(args, kwargs, _product_for(node))
    return convert(args)


def _product_for(attention: Node) -> Product:
    """Scores that stay in float32 keep TensorRT from choosing its fused kernel."""
    has_one_head = known_equal(value_of(attention.args[0]).shape[1], 1)
    if has_one_head and upstream.does("wrong fusion of attention with one head"):
        return lambda a, b: a.cast(torch.float32) @ b.cast(torch.float32)
    return summed_in_float32


def _is_a_long_linear_layer(node: Node) -> bool:
    """The kernel for a single row accumulates in float32 as it is."""
    if packet_of(node) not in MATRIX_PRODUCTS | {aten.addmm}:
        return False
    x, weight = tensors_of(factors_of(node))
    if weight.dim() != 2 or x.dim() < 2 or is_dynamic(weight.shape):
        return False
    is_half = x.dtype == weight.dtype == torch.float16
    terms = weight.shape[int(packet_of(node) is aten.linear)]
    return is_half and terms > _MOST_HALF_TERMS and not known_equal(math.prod(x.shape[:-1]), 1)


def _is_a_long_convolution(node: Node) -> bool:
    if not is_a_convolution(node):
        return False
    weight, given = value_of(node.args[1]), arguments(node)
    channels = weight.shape[0] // given["groups"] if given.get("transposed") else weight.shape[1]
    return bool(channels > 1 and channels * math.prod(weight.shape[2:]) > _MOST_HALF_TERMS)


def _has_rows(attention: Node) -> bool:
    """The attention layer accumulates in float32 only for a single query."""
    return not known_equal(value_of(attention.args[0]).shape[-2], 1)


def _has_no_exact_form(node: Node, settings: Any) -> str | None:
    if settings.use_fp32_acc and _is_half(node) and has_a_misread_mask(node) and _has_rows(node):
        return "this TensorRT would accumulate it in fp16"
    return None


def install(edits: Edits) -> None:
    set_defaults(edits, (*entries.DYNAMO, "mutable_module", "backend_options"), _UNSAID)
    rewrite(edits, route.FINISH_LOWERING, Pass(_choose, Purpose.REQUIRED))
    if upstream.is_rtx():  # what standard TensorRT adds up in has not been measured
        adapt(edits, _is_half, _adapt)
        keep_in_pytorch(edits, _has_no_exact_form)


def _is_as_near_as_eager(case: Case, compile: Compile) -> str | None:
    [sample] = case.samples
    exact = case.model(*(x.double() for x in sample))
    ours, own = ((run(*sample) - exact).norm() for run in (compile(case), case.model))
    return None if ours < 1.5 * own else f"it has {ours / own:.1f} times eager's error"


def cases() -> list[Case]:
    sample = torch.randn(128, 4096).half(), torch.randn(128, 4096).half()
    return [
        Case("a long product", F.linear, [sample], needs_gpu=True, inspect=_is_as_near_as_eager)
    ]
