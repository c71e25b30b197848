"""Keeps the routing of a mixture of experts in the engine, and small experts too.

Such a layer sorts its tokens by the expert that each has chosen, counts them, and multiplies each
group of rows with its expert's weights.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from trt_patches.conversion.limits import largest_volume
from trt_patches.fx.families import VIEWS, is_a_grouped_product
from trt_patches.fx.nodes import arguments, bounds, constant_of, is_dynamic, packet_of, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import (
    Match,
    Pass,
    Purpose,
    Rule,
    calls_of,
    enter,
    leave_to_pytorch,
    rewrite,
    route,
)
from trt_patches.pipeline.placement import may_choose
from trt_patches.upstream.pytorch import real_tensors, tree_leaves

PATCH = Patch(
    fault="A mixture of experts is cut into several engines for each layer, with `sort`, `histc` "
    "and the grouped matrix products in PyTorch between them. On 2.15, bf16 experts fix a dynamic "
    "length at the example's.",
    fix="Sorts and counts tokens in the engine. Small experts become one matrix product in the "
    "engine. Large ones run as one PyTorch partition in each layer if PyTorch has a grouped kernel "
    "for them, and otherwise as a batched product in the engine.",
)

aten = torch.ops.aten
_PICKERS = aten.topk.default, aten.max.dim, aten.argmax.default
_BARE = "dynamo.convert"  # the entry point that returns one serialized engine
_MOST_EXPERTS = 2048
_EXACT = torch.int64, torch.int32, torch.float32  # which hold the number of any expert
_MOST_PAIRS = 2**27  # of a token and an expert
# Below both, multiplying every row with every expert should take less time than a call to one more
# engine does.
_MOST_WEIGHT_BYTES, _MOST_MULTIPLICATIONS = 2**27, 10**10
_MOST_GATHERED_BYTES = 2**31  # of the weights that the blocks of one product pick


def _choices(node: Node) -> int | None:
    """The number of experts, if the node holds indices from a top-k, a maximum or a table."""
    while packet_of(node) in VIEWS | {aten._to_copy} and value_of(node).dtype in _EXACT:
        if node.target is aten.view.dtype:
            return None
        node = node.all_input_nodes[0]
    if node.target in (aten.cat.default, aten.where.self):
        parts = node.args[0] if node.target is aten.cat.default else node.args[1:]
        counts = [_choices(part) or 0 for part in tree_leaves(parts)]
        return max(counts) if all(counts) else None
    if node.target is aten.scalar_tensor.default and type(number := node.args[0]) is int:
        return number + 1 if number >= 0 else None
    if packet_of(node) in (aten.index, aten.index_select, aten.embedding):
        return _choices_in_a_table(node.all_input_nodes[0])
    is_an_index = node.target is operator.getitem and node.args[1] == 1
    picker = node.all_input_nodes[0] if is_an_index else node
    if picker.target not in _PICKERS or (axis := arguments(picker)["dim"]) is None:
        return None
    count = (value_of(picker.args[0]).shape or (1,))[axis]
    return None if is_dynamic(count) else int(count)


def _choices_in_a_table(node: Node) -> int | None:
    """A refit could put other numbers there."""
    if node.op != "get_attr" or not compilation.lowering().settings.immutable_weights:
        return None
    table = constant_of(node)
    with real_tensors():
        is_valid = table.dtype in (torch.int32, torch.int64) and table.numel() and table.min() >= 0
        return int(table.max()) + 1 if is_valid else None


def _is_affordable(ids: Node, experts: int) -> bool:
    return experts <= _MOST_EXPERTS and experts * largest_volume(value_of(ids).shape) <= _MOST_PAIRS


def _results_of_sorts(graph: Graph) -> list[Node]:
    return [user for node in calls_of({aten.sort})(graph) for user in node.users]


def _sort_by_expert(result: Node) -> Match | None:
    given = arguments(result.all_input_nodes[0])
    ids, experts = given["self"], _choices(given["self"])
    if not experts or value_of(ids).dim() != 1 or given["descending"]:
        return None
    return Match(ids, experts, result.args[1] == 0) if _is_affordable(ids, experts) else None


def _counting_sort(ids: Tensor, experts: int, gives_values: bool) -> Tensor:
    """The sorted ids, or else their places. Unlike TensorRT's top-k, it takes any length."""
    places = torch.arange(ids.shape[0], device=ids.device)
    chosen = (ids == torch.arange(experts, device=ids.device).unsqueeze(1)).int()
    counts = chosen.sum(1, keepdim=True, dtype=torch.int32)
    ends = counts.cumsum(0, dtype=torch.int32)
    if gives_values:
        return (ends <= places).sum(0).to(ids.dtype)
    new = ((ends - counts + chosen.cumsum(1, dtype=torch.int32) - 1) * chosen).sum(0)
    return places.index_put((new,), places)


def _histogram_of_integers(node: Node) -> Match | None:
    ids, bins, low, high = arguments(node).values()
    if ids.target is aten._to_copy.default and value_of(ids).dtype == torch.float32:
        ids = ids.args[0]  # on the CPU, `histc` takes only floats
    if value_of(ids).is_floating_point() or not all(type(n) is int for n in (bins, low, high)):
        return None
    is_small = -_MOST_EXPERTS <= low < high <= _MOST_EXPERTS and _is_affordable(ids, bins)
    return Match(ids, bins, low, high, value_of(node).dtype) if is_small else None


def _counted(ids: Tensor, bins: int, low: int, high: int, dtype: torch.dtype) -> Tensor:
    ids = ids.reshape(-1).long()
    own = ((ids.clamp(low, high) - low) * bins // (high - low)).clamp(max=bins - 1)
    hits = (
        (own == torch.arange(bins, device=ids.device).unsqueeze(1)) & (ids >= low) & (ids <= high)
    )
    return hits.sum(1).to(dtype)


def _grouped_products(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if is_a_grouped_product(node.target)]


def _plain_product(node: Node) -> Match | None:
    rows, weights, ends, *rest = arguments(node).values()
    x, w = value_of((rows, weights))
    if ends is None or any(rest) or (x.dim(), w.dim()) != (2, 3) or is_dynamic(w.shape):
        return None
    return Match(rows, weights, ends)


def _small_experts(node: Node) -> Match | None:
    if not (match := _plain_product(node)):
        return None
    x, w, _ = value_of(match.operands)
    count = largest_volume(w.shape)
    is_small = count * w.element_size() <= _MOST_WEIGHT_BYTES
    is_small &= count * largest_volume(x.shape[:1]) <= _MOST_MULTIPLICATIONS
    return match if is_small else None


def _with_every_expert(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each row then selects its own expert's result, so that no other's overflow reaches it."""
    count, (experts, depth, width) = rows.shape[0], weights.shape
    every = F.linear(rows, weights.transpose(1, 2).reshape(experts * width, depth))
    places = torch.arange(count, device=rows.device)
    own = (ends <= places.unsqueeze(1)).sum(1)
    picked = every.reshape(count * experts, width).index_select(
        0, places * experts + own.clamp(max=experts - 1)
    )
    return torch.where((own < experts).unsqueeze(1), picked, 0)


def _experts_without_a_kernel(node: Node) -> Match | None:
    """Without a grouped kernel, PyTorch reads the offsets on the host and loops over them."""
    if not (match := _plain_product(node)):
        return None
    x, w, _ = value_of(match.operands)
    least, most = bounds(x.shape[0])
    has_a_kernel = packet_of(node) is aten._grouped_mm and w.dtype == torch.bfloat16
    has_a_kernel &= torch.cuda.get_device_capability()[0] in (9, 10)
    gathered = min(most, 2 * len(w)) * w.shape[1] * w.shape[2] * w.element_size()
    is_better = not has_a_kernel and gathered <= _MOST_GATHERED_BYTES
    is_bare = _BARE in compilation.current().calls
    must = is_bare or not may_choose(compilation.lowering().settings)
    return match if least and (is_better or must) else None


def _in_blocks(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Cuts each group into blocks of equal height, and multiplies each with its expert's weights.

    A block is as high as an average group, so however the rows are routed, there are at most twice
    as many blocks as experts. The rows that fill up a block are never picked.
    """
    count, experts = rows.shape[0], weights.shape[0]
    height, blocks = (count + experts - 1) // experts, torch.sym_min(count, 2 * experts)

    def numbers(end: Any) -> Tensor:
        return torch.arange(end, dtype=ends.dtype, device=ends.device)

    def owners(places: Tensor, limits: Tensor) -> Tensor:
        return (limits <= places.unsqueeze(1)).sum(1).clamp(max=experts - 1)

    starts = torch.cat([ends.new_zeros(1), ends])[:-1]
    own_blocks = (ends - starts + (height - 1)) // height
    block_ends = own_blocks.cumsum(0, dtype=ends.dtype)
    shifts = (block_ends - own_blocks) * height - starts  # from a row to its place in the blocks
    owner = owners(numbers(blocks), block_ends)
    sources = (numbers(blocks) * height - shifts[owner]).unsqueeze(1) + numbers(height)
    products = rows[sources.clamp(0, count - 1)] @ weights.mT.index_select(0, owner).mT
    is_routed = numbers(count) < ends[-1]
    places = (numbers(count) + shifts[owners(numbers(count), ends)]) * is_routed
    return torch.where(is_routed.unsqueeze(1), products[places // height, places % height], 0)


def _keep_experts_together(gm: GraphModule) -> bool:
    """An engine for the activation between two products in PyTorch costs more than it saves.

    The converter of 2.15 is not even asked: it would fix a dynamic number of rows at the example's,
    and with a static one it multiplies every row with every expert, however large.
    """
    layers, products = defaultdict(list), _grouped_products(gm.graph)
    leave_to_pytorch(products, "its experts are large")
    for node in products:
        layers[arguments(node)["offs"]].append(node)
    between: set[Node] = set()
    for first, *_, last in (nodes for offs, nodes in layers.items() if offs and len(nodes) > 1):
        after, node = {first}, first
        while (node := node.next) is not last:
            after |= set() if after.isdisjoint(node.all_input_nodes) else {node}
        before = {last}
        while (node := node.prev) is not first:
            before |= set() if before.isdisjoint(node.users) else {node}
        between |= after & before
    leave_to_pytorch(between, "it stands between the grouped products of one layer")
    return bool(products)


def install(edits: Edits) -> None:
    enter(edits, [_BARE])
    rewrite(
        edits,
        route.SPEED_UP,
        Rule(_results_of_sorts, _sort_by_expert, _counting_sort, Purpose.SPEED),
        Rule(calls_of({aten.histc}), _histogram_of_integers, _counted, Purpose.SPEED),
        Rule(_grouped_products, _small_experts, _with_every_expert, Purpose.SPEED),
        Rule(_grouped_products, _experts_without_a_kernel, _in_blocks, Purpose.SPEED),
        Pass(_keep_experts_together, Purpose.SPEED),
    )


def _routed(scores: Tensor) -> Any:
    ids = scores.topk(2).indices.flatten().sort().values
    return ids, torch.histc(ids.float(), 4, 0, 3)


def cases() -> list[Case]:
    samples = [(torch.randn(tokens, 4),) for tokens in (6, 40)]
    return [Case("tokens sorted by expert", _routed, samples, length(64))]
