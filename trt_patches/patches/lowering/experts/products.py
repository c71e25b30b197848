"""Forms in an engine of the product of each group of rows with its expert's weights."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from trt_patches.conversion.limits import MAX_VOLUME, largest_volume
from trt_patches.fx.families import is_a_grouped_product
from trt_patches.fx.nodes import arguments, bounds, is_dynamic, packet_of, value_of
from trt_patches.patching import compilation
from trt_patches.pipeline import Match, Purpose, Rule
from trt_patches.pipeline.placement import may_choose

from .routing import experts_per_token

aten = torch.ops.aten
BARE = "dynamo.convert"  # the entry point that returns one serialized engine
# Below both, multiplying every row with every expert should take less time than a call to one more
# engine does.
_MOST_WEIGHT_BYTES, _MOST_MULTIPLICATIONS = 2**27, 10**10
_MOST_GATHERED_BYTES = 2**31  # of the weights that the blocks of one product pick
_GATHERING = 7  # times as long as it takes to read the same weights
_USUAL_TOKENS = 2048  # that every expert can multiply in the time that gathering the blocks takes


def grouped_products(graph: Graph) -> list[Node]:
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


def _without_a_kernel(node: Node) -> Match | None:
    """Without a grouped kernel, PyTorch reads the offsets on the host and loops over them."""
    if not (match := _plain_product(node)):
        return None
    x, w, _ = value_of(match.operands)
    has_a_kernel = packet_of(node) is aten._grouped_mm and w.dtype == torch.bfloat16
    has_a_kernel &= torch.cuda.get_device_capability()[0] in (9, 10)
    is_wanted = not has_a_kernel or _must_be_in_an_engine()
    return match if is_wanted and bounds(x.shape[0])[0] else None


def _must_be_in_an_engine() -> bool:
    return BARE in compilation.current().calls or not may_choose(compilation.lowering().settings)


def _experts_for_few_tokens(node: Node) -> Match | None:
    """Up to twice the weights' shorter side, it needs no more memory than blocks do."""
    if not (match := _without_a_kernel(node)):
        return None
    x, w, _ = value_of(match.operands)
    (experts, *sides), most = w.shape, bounds(x.shape[0])[1]
    picked = experts_per_token(match.operands[2], x.shape[0])
    tokens = most / picked
    fits = max(w.numel(), experts * tokens * max(sides)) <= MAX_VOLUME
    is_faster = experts <= _GATHERING * most and tokens <= max(_USUAL_TOKENS, 2 * min(sides))
    return Match(*match.operands, picked) if fits and is_faster else None


def _starts(ends: Tensor) -> Tensor:
    return torch.cat([ends.new_zeros(1), ends])[:-1]


def _owners(places: Tensor, ends: Tensor) -> Tensor:
    """The expert in whose group each place lies, or else the last."""
    return (ends <= places.unsqueeze(1)).sum(1).clamp(max=ends.shape[0] - 1)


def _padded_to_the_tokens(rows: Tensor, weights: Tensor, ends: Tensor, picked: int) -> Tensor:
    """Gives every expert as many rows as one can have. Those beyond its own are never picked."""
    count = rows.shape[0]
    height, starts = count // picked, _starts(ends)
    steps, places = (torch.arange(n, dtype=ends.dtype, device=ends.device) for n in (height, count))
    products = rows[(starts.unsqueeze(1) + steps).clamp(0, count - 1)] @ weights
    own = _owners(places, ends)
    results = products[own, (places - starts[own]).clamp(0, height - 1)]
    return torch.where((places < ends[-1]).unsqueeze(1), results, 0)


def _experts_to_gather(node: Node) -> Match | None:
    if not (match := _without_a_kernel(node)):
        return None
    x, w, _ = value_of(match.operands)
    gathered = min(bounds(x.shape[0])[1], 2 * len(w)) * w.shape[1] * w.shape[2] * w.element_size()
    return match if gathered <= _MOST_GATHERED_BYTES or _must_be_in_an_engine() else None


def _in_blocks(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Cuts each group into blocks of equal height, and multiplies each with its expert's weights.

    A block is as high as an average group, so however the rows are routed, there are at most twice
    as many blocks as experts. The rows that fill up a block are never picked.
    """
    count, experts = rows.shape[0], weights.shape[0]
    height, blocks = (count + experts - 1) // experts, torch.sym_min(count, 2 * experts)

    def numbers(end: Any) -> Tensor:
        return torch.arange(end, dtype=ends.dtype, device=ends.device)

    starts = _starts(ends)
    own_blocks = (ends - starts + (height - 1)) // height
    block_ends = own_blocks.cumsum(0, dtype=ends.dtype)
    shifts = (block_ends - own_blocks) * height - starts  # from a row to its place in the blocks
    owner = _owners(numbers(blocks), block_ends)
    sources = (numbers(blocks) * height - shifts[owner]).unsqueeze(1) + numbers(height)
    products = rows[sources.clamp(0, count - 1)] @ weights.mT.index_select(0, owner).mT
    is_routed = numbers(count) < ends[-1]
    places = (numbers(count) + shifts[_owners(numbers(count), ends)]) * is_routed
    return torch.where(is_routed.unsqueeze(1), products[places // height, places % height], 0)


RULES = (
    Rule(grouped_products, _small_experts, _with_every_expert, Purpose.SPEED),
    Rule(grouped_products, _experts_for_few_tokens, _padded_to_the_tokens, Purpose.SPEED),
    Rule(grouped_products, _experts_to_gather, _in_blocks, Purpose.SPEED),
)
