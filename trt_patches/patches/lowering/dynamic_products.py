"""Gets Hopper's own kernels for large half-precision linear layers with dynamic sizes.

TensorRT-RTX gives such a layer Ampere's kernel, unless that kernel also computes something in
float32. It takes such work in only for a matrix of rows that does not come straight from a reshape,
and only if it has not joined the layer with others that read the same rows.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.limits import MAX_VOLUME, largest_volume
from trt_patches.fx.barriers import negated_twice
from trt_patches.fx.emit import emit
from trt_patches.fx.epilogues import is_a_linear_layer
from trt_patches.fx.nodes import arguments, bounds, factors_of, is_dynamic, maker_of, value_of
from trt_patches.fx.tracing import Traced
from trt_patches.network import HALVES
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route
from trt_patches.pipeline.outline import lowered_nodes
from trt_patches.upstream.partitioning import runs_in_pytorch
from trt_patches.upstream.pytorch import hint_of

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
_Weights = tuple[tuple[Node, Node | None], ...]  # the matrix and the bias of each layer


def _is_plain(layer: Node) -> bool:
    """Whether it has constant weights that TensorRT need not pad, and will be in an engine."""
    if layer.target is not aten.linear.default:
        return False
    _, *weights = (operand for operand in arguments(layer).values() if operand is not None)
    if any(weight.op != "get_attr" for weight in weights) or value_of(layer).dtype not in HALVES:
        return False
    matrix, *bias = value_of(weights)
    is_aligned = not any(size % _ALIGNMENT for size in matrix.shape)
    is_plain = is_aligned and all(b.shape == matrix.shape[:1] for b in bias)
    return is_plain and not runs_in_pytorch(layer, compilation.lowering().settings)


def _are_slow(layers: list[Node]) -> bool:
    x, *others = {layer.args[0] for layer in layers}
    if any(user.op == "output" for layer in layers for user in layer.users):
        return False  # it would be copied out, and logits can take gigabytes
    if others or len(layers) > _MOST_JOINED or not all(map(_is_plain, layers)):
        return False
    *sizes, depth = value_of(x).shape
    rows, width = math.prod(sizes), sum(value_of(layer).shape[-1] for layer in layers)
    if not is_dynamic(rows) or bounds(rows)[0] < 1 or largest_volume([*sizes, width]) > MAX_VOLUME:
        return False
    return (hint_of(rows) or 0) >= _LEAST_ROWS and min(depth, width) >= _LEAST_COLUMNS


def _slow_groups(graph: Graph) -> list[list[Node]]:
    """Layers that read the same values stay one kernel, on which `early_reads` relies."""
    readers = defaultdict(list)
    for layer in filter(is_a_linear_layer, graph.nodes):
        readers[maker_of(factors_of(layer)[0])].append(layer)
    return list(filter(_are_slow, readers.values()))


def _concatenated(like: Node, pairs: _Weights) -> list[Node]:
    """The builder concatenates them on the host, so the GPU holds no further copy."""
    for constant in (node for pair in pairs for node in pair if node and node > like):
        like.prepend(constant)
    matrix = emit(like, aten.cat.default, [weight for weight, _ in pairs])
    if not any(bias for _, bias in pairs):
        return [matrix]
    kind = {"dtype": value_of(like).dtype, "device": value_of(like).device}
    biases = [
        bias or emit(like, aten.full.default, [len(value_of(weight))], 0, **kind)
        for weight, bias in pairs
    ]
    return [matrix, emit(like, aten.cat.default, biases)]


def _joined(layers: list[Node], known: dict[_Weights, list[Node]]) -> Node:
    """A model can apply the same layers many times, and their weights are then joined once."""
    first, start = layers[0], 0
    pairs = tuple((given["weight"], given["bias"]) for given in map(arguments, layers))
    with first.graph.inserting_before(first):
        known[pairs] = known.get(pairs) or _concatenated(first, pairs)
        whole = emit(first, aten.linear.default, first.args[0], *known[pairs])
        for layer in layers:
            end = start + value_of(layer).shape[-1]
            layer.replace_all_uses_with(emit(layer, aten.slice.Tensor, whole, -1, start, end))
            start = end
    return whole


def _through_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The last reshape keeps a GELU out of the kernel, where it is slower than in its own.

    If a cast came last, a result that goes on to PyTorch would first be stored in float32.
    """
    rows = negated_twice(x.reshape(-1, x.shape[-1]))
    result = F.linear(rows, weight, bias).float().neg().to(x.dtype).neg()
    return result.reshape(*x.shape[:-1], len(weight))


def _run(gm: GraphModule) -> bool:
    groups, known = _slow_groups(gm.graph), dict[_Weights, list[Node]]()
    for layers in groups:
        layer = _joined(layers, known) if len(layers) > 1 else layers[0]
        Traced(_through_float32, [*arguments(layer).values()], layer, {}).splice(layer)
    return bool(groups)


def not_needed() -> str | None:
    is_timed = upstream.is_rtx_on_hopper() and upstream.does("float32 in a bfloat16 epilogue")
    return None if is_timed else "it is known to be faster only with TensorRT-RTX 1.6 on Hopper"


def install(edits: Edits) -> None:
    upstream.hook("registry")
    rewrite(edits, route.FINISH_LOWERING, Pass(_run, Purpose.SPEED))


def _ends_in_float32(case: Case, compile: Compile) -> str | None:
    """A timing would depend on the machine, so this reads the graph."""
    [layer] = filter(is_a_linear_layer, lowered_nodes(case, compile))
    is_widened = any(value_of(user).dtype == torch.float32 for user in layer.users if user.users)
    return None if is_widened else "it gets Ampere's kernel"


def cases() -> list[Case]:
    model = nn.Sequential(nn.Linear(384, 384), nn.GELU()).half()
    samples = [(torch.randn(batch, 64, 384).half(),) for batch in (4, 2)]
    inspect = None if not_needed() else _ends_in_float32
    return [Case("a large layer with a dynamic batch", model, samples, length(8), inspect=inspect)]
