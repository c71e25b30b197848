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
from trt_patches.conversion.limits import MAX_VOLUME, largest_volume
from trt_patches.conversion.register import current_net
from trt_patches.fx.epilogues import is_a_linear_layer
from trt_patches.fx.families import WHOLE_VIEWS
from trt_patches.fx.nodes import arguments, constant_of, is_dynamic, maker_of, readers_of, value_of
from trt_patches.network import HALVES, Tensor, wrap
from trt_patches.network.net import kind_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.upstream import interpreter
from trt_patches.upstream.pytorch import hint_of
from trt_patches.upstream.registry import converts_by_stock

PATCH = Patch(
    fault="With TensorRT-RTX on Hopper, a large linear layer in half precision takes up to 1.8 "
    "times as long with dynamic sizes as with static ones.",
    fix="Adds steps that change no value, and that make TensorRT pick Hopper's kernel.",
)

aten = torch.ops.aten
# With fewer rows at the usual size, or fewer columns on either side, nothing is gained.
_LEAST_ROWS, _LEAST_COLUMNS = 128, 384
_ALIGNMENT = 8
_MOST_JOINED = 4  # layers, whose results then all need memory at once

# By interpreter, the results of joined layers whose nodes have not yet had their turn.
_waiting: WeakKeyDictionary[Any, dict[Node, trt.ITensor]] = WeakKeyDictionary()


def _siblings(layer: Node) -> list[Node]:
    """Layers that read the same values must stay one kernel, on which `early_reads` relies."""
    return sorted(filter(is_a_linear_layer, readers_of(maker_of(layer.args[0]))))


def _is_plain(layer: Node) -> bool:
    """Whether it has constant weights that need no padding, and its result stays in the engine.

    A result that leaves would be copied once more, and logits can take gigabytes.
    """
    if layer.target is not aten.linear.default or not converts_by_stock(layer):
        return False
    _, *weights = filter(None, arguments(layer).values())
    if any(weight.op != "get_attr" for weight in weights):
        return False
    matrix, *biases = value_of(weights)
    if any(size % _ALIGNMENT for size in matrix.shape):
        return False
    stays = all(reader.op != "output" for reader in readers_of(layer, WHOLE_VIEWS))
    return stays and all(bias.shape == matrix.shape[:1] for bias in biases)


def _is_slow(node: Node) -> bool:
    """A refit must find each weight as it is, whatever its example's size."""
    if node.target is not aten.linear.default or value_of(node).dtype not in HALVES:
        return False
    *sizes, depth = value_of(node.args[0]).shape
    if not is_dynamic(rows := math.prod(sizes)) or (hint_of(rows) or 0) < _LEAST_ROWS:
        return False
    layers = _siblings(node)
    is_joinable = len(layers) <= _MOST_JOINED and all(n.args[0] is node.args[0] for n in layers)
    if not (layers and is_joinable and all(map(_is_plain, layers))):
        return False
    width = sum(value_of(layer).shape[-1] for layer in layers)
    is_large = min(depth, width) >= _LEAST_COLUMNS and largest_volume([*sizes, width]) <= MAX_VOLUME
    return is_large and interpreter.current().compilation_settings.immutable_weights


def _joined_weights(layers: list[Node]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """They are joined on the host, so that the GPU holds no further copy."""
    given = [arguments(layer) for layer in layers]
    matrices = [constant_of(each["weight"]).detach().cpu() for each in given]
    biases = [
        constant_of(each["bias"]).detach().cpu() if each["bias"] else matrix.new_zeros(len(matrix))
        for each, matrix in zip(given, matrices, strict=True)
    ]
    return torch.cat(matrices), torch.cat(biases) if any(each["bias"] for each in given) else None


def _through_float32(convert: Convert, x: Tensor, weights: Any) -> Tensor:
    """The last reshape keeps a GELU out of the kernel, where it is slower than in its own."""
    rows = x.flatten(0, x.rank - 1).unary("NEG").unary("NEG")
    y = wrap(x.net, convert((rows.raw, *weights)))
    y = y.cast(torch.float32).unary("NEG").cast(x.dtype).unary("NEG")
    return y.reshape((*x.shape[:-1], y.shape[-1]))


def _adapt(convert: Convert, node: Node, args: Any, kwargs: Any) -> Any:
    compilation.note(__name__)
    x, layers = wrap(current_net("rows"), args[0]), _siblings(node)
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


def not_needed() -> str | None:
    is_timed = upstream.is_rtx_on_hopper() and upstream.does("float32 in a bfloat16 epilogue")
    return None if is_timed else "it is known to be faster only with TensorRT-RTX 1.6 on Hopper"


def install(edits: Edits) -> None:
    upstream.hook("registry")
    adapt(edits, _is_slow, _adapt)


def _is_widened(case: Case, compile: Compile) -> str | None:
    """A timing would depend on the machine, so this looks for the negations in the network."""
    kinds: set[Any] = set()

    def watch(inner: Any, owner: Any, node: Node) -> Any:
        result, net = inner(owner, node), owner.ctx.net
        kinds.update(kind_of(net.get_layer(n)) for n in range(net.num_layers))
        return result

    with Edits() as edits:
        edits.intercept(upstream.hook("run_node"), watch)
        compile(case)
    return None if trt.LayerType.UNARY in kinds else "it gets Ampere's kernel"


def cases() -> list[Case]:
    model = nn.Sequential(nn.Linear(384, 384), nn.GELU()).half()
    samples = [(torch.randn(batch, 64, 384).half(),) for batch in (4, 2)]
    inspect = None if not_needed() else _is_widened
    return [Case("a large layer with a dynamic batch", model, samples, length(8), inspect=inspect)]
