"""Adds up float16 products, convolutions and attention in float32, as PyTorch does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.attention import can_be_spelled_out, spelled_out, summed_in_float32
from trt_patches.conversion.register import current_net
from trt_patches.fx.families import multiplies_matrices
from trt_patches.fx.nodes import known_equal, packet_of, tensors_of, value_of
from trt_patches.network import constant, wrap
from trt_patches.patching import journal
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream import entries, interpreter
from trt_patches.upstream.calls import lowering_settings, with_default

PATCH = Patch(
    fault="Float16 matrix products, convolutions and attention add up in float16, for two to "
    "eight times eager's error.",
    fix="`use_fp32_acc` is on unless you pass it or the model is quantized. On TensorRT-RTX 1.6 it "
    "also covers convolutions and attention.",
)

Inner = Callable[..., Any]
aten = torch.ops.aten
# It counts as False until lowering is over, which would widen all of a decomposed attention.
_UNSAID = {"use_fp32_acc": None}


def _function(inner: Inner, /, *args: Any, **kwargs: Any) -> Any:
    return inner(*args, **(_UNSAID | kwargs))


def _backend(inner: Inner, kwargs: Mapping[str, Any] | None) -> Any:
    return inner(with_default(kwargs, _UNSAID))


def _lower(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A cast between a dequantizer and its product would cost it the quantized kernel."""
    gm, settings = inner(gm, *args, **kwargs), lowering_settings(args, kwargs)
    if settings and settings.use_fp32_acc is None:
        settings.use_fp32_acc = not any("quantize" in str(node.target) for node in gm.graph.nodes)
        halves = (node for node in gm.graph.nodes if _is_half(node))
        journal.note(__name__, any(multiplies_matrices(node.target) for node in halves))
    return gm


def _is_half(node: Node) -> bool:
    return [tensor.dtype for tensor in tensors_of(node)[:1]] == [torch.float16]


def _call(inner: Inner, owner: Any, target: Any, args: Any, kwargs: Any) -> Any:
    node = interpreter.current_node()
    if _is_half(node) and interpreter.current().compilation_settings.use_fp32_acc:
        # The attention layer already adds up in float32 for a single query.
        if can_be_spelled_out(node) and not known_equal(value_of(node.args[0]).shape[2], 1):
            return spelled_out(args, kwargs, summed_in_float32)
        if _needs_an_epilogue(node) and args[0].dtype == trt.float16:
            return _with_epilogue(
                inner(owner, target, (*args[:2], None, *args[3:]), kwargs), args[2]
            )
    return inner(owner, target, args, kwargs)


def _needs_an_epilogue(node: Node) -> bool:
    """A batch norm makes one."""
    is_plain = node.target is aten.convolution.default and not node.args[6]
    if not (is_plain or "conv_asym_pad" in str(node.target)):
        return False
    return [*map(packet_of, node.users)] != [aten._native_batch_norm_legit_no_training]


def _with_epilogue(raw: trt.ITensor, bias: Any) -> trt.ITensor:
    """Only the kernels that TensorRT generates for a float32 epilogue add up in float32."""
    y = wrap(current_net("sum"), raw)
    bias = torch.zeros(raw.shape[1], device="cpu") if bias is None else bias
    shift = wrap(y.net, bias) if isinstance(bias, trt.ITensor) else constant(y.net, bias.float())
    return (y.cast(torch.float32) + shift.cast(torch.float32).along(1, y.rank)).cast(y.dtype).raw


def install(edits: Edits) -> None:
    for point in (*entries.DYNAMO, "mutable_module"):
        edits.intercept(upstream.hook(point), _function)
    edits.intercept(upstream.hook("backend_options"), _backend)
    edits.intercept(upstream.hook("post_lowering"), _lower)
    if upstream.fuses_float32_sums():
        interpreter.observe(edits)
        edits.intercept(upstream.hook("interpreter").call_function, _call)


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
