"""Keeps the routing of a mixture of experts in the engine, and small experts too.

Such a layer sorts its tokens by the expert that each has chosen, counts them, and multiplies each
group of rows with its expert's weights.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.nodes import arguments
from trt_patches.patching.case import Case, length
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, enter, leave_to_pytorch, rewrite, route

from . import products, routing

PATCH = Patch(
    fault="A mixture of experts is cut into several engines for each layer, with `sort`, `histc` "
    "and the grouped matrix products in PyTorch between them. On 2.15, bf16 experts fix a dynamic "
    "length at the example's.",
    fix="Sorts and counts tokens in the engine. Small experts become one matrix product in the "
    "engine. Large ones run as one PyTorch partition in each layer if PyTorch has a grouped kernel "
    "for them, and otherwise as a batched product in the engine.",
)


def _keep_experts_together(gm: GraphModule) -> bool:
    """An engine for the activation between two products in PyTorch costs more than it saves.

    The converter of 2.15 is not even asked: it would fix a dynamic number of rows at the example's,
    and with a static one it multiplies every row with every expert, however large.
    """
    layers, left = defaultdict(list), products.grouped_products(gm.graph)
    leave_to_pytorch(left, "its experts are large")
    for node in left:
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
    return bool(left)


def install(edits: Edits) -> None:
    enter(edits, [products.BARE])
    together = Pass(_keep_experts_together, Purpose.SPEED)
    # The products come first, since they read the routing as the model has written it.
    rewrite(edits, route.SPEED_UP, *products.RULES, *routing.RULES, together)


def _routed(scores: Tensor) -> Any:
    ids = scores.topk(2).indices.flatten().sort().values
    return ids, torch.histc(ids.float(), 4, 0, 3)


def cases() -> list[Case]:
    samples = [(torch.randn(tokens, 4),) for tokens in (6, 40)]
    return [Case("tokens sorted by expert", _routed, samples, length(64))]
