"""Gets Hopper's own kernels for large half-precision linear layers with dynamic sizes.

TensorRT-RTX gives such a layer Ampere's kernel, unless that kernel also computes something in
float32. It takes such work in only for a matrix of rows that does not come straight from a reshape,
and only if it has not joined the layer with others that read the same rows.
"""

from __future__ import annotations

import math
from typing import Any
from weakref import WeakKeyDictionary

import tensorrt as trt
import torch
from torch import nn
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.inspection import layer_ranks
from trt_patches.conversion.joining import joinable, leaves_the_engine
from trt_patches.conversion.limits import MAX_VOLUME, largest_volume
from trt_patches.conversion.norms import over_rows, readers_of_a_norm
from trt_patches.conversion.register import current_net
from trt_patches.fx.nodes import arguments, constant_of, is_dynamic, value_of
from trt_patches.network import HALVES, Tensor, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.pipeline.timed import unless_rtx_1_6_on_hopper
from trt_patches.upstream import interpreter
from trt_patches.upstream.pytorch import hint_of

PATCH = Patch(
    fault="With TensorRT-RTX on Hopper, a large linear layer in half precision takes up to 1.8 "
    "times as long with dynamic sizes as with static ones.",
    fix="Adds steps that change no value, and that make TensorRT pick Hopper's kernel.",
)

aten = torch.ops.aten
# With fewer rows at the usual size, or fewer columns on either side, nothing is gained.
_LEAST_ROWS, _LEAST_COLUMNS = 128, 384
_MANY_ROWS, _LEAST_COLUMNS_OF_MANY = 4096, 96  # as in the first stages of a model for images

# By interpreter, the results of joined layers whose nodes have not yet had their turn.
_waiting: WeakKeyDictionary[Any, dict[Node, trt.ITensor]] = WeakKeyDictionary()


def _is_slow(node: Node) -> bool:
    """A result that leaves the engine would be copied once more, and logits can take gigabytes."""
    if node.target is not aten.linear.default or value_of(node).dtype not in HALVES:
        return False
    *sizes, depth = value_of(node.args[0]).shape
    if not is_dynamic(rows := math.prod(sizes)) or (usual := hint_of(rows) or 0) < _LEAST_ROWS:
        return False
    if not (layers := joinable(node)) or any(map(leaves_the_engine, layers)):
        return False
    width = sum(value_of(layer).shape[-1] for layer in layers)
    # Without a reshape after it, a narrow layer would lose more to its activation than it gains.
    has_many_rows = len(sizes) > 1 and usual >= _MANY_ROWS
    least = _LEAST_COLUMNS_OF_MANY if has_many_rows else _LEAST_COLUMNS
    return min(depth, width) >= least and largest_volume([*sizes, width]) <= MAX_VOLUME


def _is_a_norm_for_slow_layers(node: Node) -> bool:
    """Its kernel is slower if it ends in the reshape to rows than if it starts with it."""
    return any(map(_is_slow, readers_of_a_norm(node)))


def _through_float32(convert: Convert, x: Tensor, weights: Any) -> Tensor:
    """The last reshape keeps a GELU out of the kernel, where it is slower than in its own."""
    rows = x.flatten(0, x.rank - 1).unary("NEG").unary("NEG")
    y = wrap(x.net, convert((rows.raw, *weights)))
    y = y.cast(torch.float32).unary("NEG").cast(x.dtype).unary("NEG")
    return y.reshape((*x.shape[:-1], y.shape[-1]))


def _joined_weights(layers: list[Node]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """They are joined on the host, so that the GPU holds no further copy."""
    given = [arguments(layer) for layer in layers]
    matrices = [constant_of(each["weight"]).detach().cpu() for each in given]
    biases = [
        constant_of(each["bias"]).detach().cpu() if each["bias"] else matrix.new_zeros(len(matrix))
        for each, matrix in zip(given, matrices, strict=True)
    ]
    return torch.cat(matrices), torch.cat(biases) if any(each["bias"] for each in given) else None


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    compilation.note(__name__)
    x, layers = wrap(current_net("rows"), args[0]), joinable(node)
    if len(layers) == 1:
        return _through_float32(convert, x, args[1:]).raw
    results = _waiting.setdefault(interpreter.current(), {})
    if node not in results:
        whole, start = _through_float32(convert, x, _joined_weights(layers)), 0
        for layer in layers:
            width = value_of(layer).shape[-1]
            results[layer] = whole.window(x.rank - 1, start, width).raw
            start += width
    return results.pop(node)


not_needed = unless_rtx_1_6_on_hopper


def install(edits: Edits) -> None:
    upstream.hook("registry")
    adapt(edits, _is_slow, _adapt)
    adapt(edits, _is_a_norm_for_slow_layers, over_rows)


def _is_widened(case: Case, compile: Compile) -> str | None:
    is_negated = layer_ranks(case, compile, trt.LayerType.UNARY)
    return None if is_negated else "it gets Ampere's kernel"


def cases() -> list[Case]:
    model = nn.Sequential(nn.Linear(384, 384), nn.GELU()).half()
    samples = [(torch.randn(batch, 64, 384).half(),) for batch in (4, 2)]
    inspect = None if not_needed() else _is_widened
    return [Case("a large layer with a dynamic batch", model, samples, length(8), inspect=inspect)]
