"""aten.native_layer_norm"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tensorrt as trt
import torch

from trt_patches import upstream
from trt_patches.conversion.register import Call, register
from trt_patches.network import Size, Tensor, highest
from trt_patches.patching.edits import Edits


def layer_norm(
    call: Call,
    x: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor | None, ...]:
    dims = range(x.rank - len(normalized_shape), x.rank)
    mean = rstd = None
    if call.uses(1) or call.uses(2):
        mean, rstd = statistics(x.cast(torch.float32), dims, eps)
    if any(highest(size) == 0 for size in x.shape):
        return x, mean, rstd
    return normalized(x, dims, weight, bias, x.shape[dims[0] :], eps), mean, rstd


def normalized(
    x: Tensor,
    dims: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[Size],
    eps: float,
) -> Tensor:
    """The normalization layer, with casts only where types demand them. `shape` is a weight's."""
    given = [part for part in (weight, bias) if part is not None]
    if needs_casts(x, given):
        x = x.cast(torch.float32)
    shape = given[0].shape if given else shape
    scale, shift = (
        (x.net.full(shape, neutral, x.dtype) if part is None else part.cast(x.dtype))
        for part, neutral in ((weight, 1), (bias, 0))
    )
    return x.normalize(dims, scale.with_rank(x.rank), shift.with_rank(x.rank), eps)


def needs_casts(x: Tensor, parameters: Sequence[Tensor]) -> bool:
    return any(part.dtype != x.dtype for part in parameters) or not _layer_computes_in_float32()


def statistics(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation."""
    mean = x.mean(*dims)
    centred = x - mean
    return mean, ((centred * centred).mean(*dims) + eps).rsqrt()


def _layer_computes_in_float32() -> bool:
    """Where it can be told to, or was seen to. Elsewhere only a cast makes sure."""
    return hasattr(trt.INormalizationLayer, "compute_precision") or upstream.is_rtx()


def _obey_precision(inner: Callable[..., Any], interpreter: Any, *args: Any, **kwargs: Any) -> Any:
    """In a weakly typed network a layer's precision is only a wish unless this flag is set."""
    config = inner(interpreter, *args, **kwargs)
    net = interpreter.ctx.net
    if not net.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED):
        layers = map(net.get_layer, range(net.num_layers))
        if any(x.type == trt.LayerType.NORMALIZATION and x.precision_is_set for x in layers):
            config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    return config


def install(edits: Edits) -> None:
    register(edits, torch.ops.aten.native_layer_norm.default, layer_norm)
    if hasattr(trt.BuilderFlag, "OBEY_PRECISION_CONSTRAINTS"):
        edits.intercept(upstream.hook("builder_config"), _obey_precision)
