"""Reading attention off a graph, whichever of PyTorch's kernels it was traced to."""

from __future__ import annotations

import operator
from dataclasses import dataclass

import torch
from torch.fx import Node

from .families import ATTENTION, RESHAPES, packets
from .nodes import arguments, is_dynamic, known_equal, packet_of, value_of

aten = torch.ops.aten
_REPEAT = RESHAPES, packets("expand"), packets("unsqueeze")
_SAME_IF_WHOLE = {aten.clone: 0, aten.slice: 0, aten.expand: 0, aten.slice_scatter: 1}


@dataclass(frozen=True)
class Attention:
    """Attention over 4-D operands, with no dropout and no mask other than `mask`."""

    result: Node
    query: Node
    key: Node  # once for each group of heads, though the model may repeat it
    value: Node
    mask: Node | None
    scale: float | None

    @property
    def groups(self) -> int:
        return int(value_of(self.key).shape[1])

    @property
    def heads(self) -> int:
        return int(value_of(self.query).shape[1])


def origin(node: Node) -> Node:
    """The node's source, looking through clones and through no-op slices and expansions."""
    if (place := _SAME_IF_WHOLE.get(packet_of(node))) is None:
        return node
    source: Node = node.args[place]  # type: ignore[assignment]
    return origin(source) if known_equal(shape_of(source), shape_of(node)) else node


def shape_of(node: Node) -> tuple[int, ...]:
    return tuple(value_of(node).shape)


def scale_of(query: Node, given: float | None) -> float:
    """PyTorch's default, unless one is given. The width must be static."""
    return int(shape_of(query)[-1]) ** -0.5 if given is None else given


def unrepeated(node: Node) -> Node:
    """The source of `x[:, :, None].expand(...).flatten(1, 2)`, or else the node itself."""
    chain = [origin(node)]
    for kinds in _REPEAT:
        if packet_of(chain[-1]) in kinds:
            chain.append(origin(chain[-1].all_input_nodes[0]))
        elif aten.expand in kinds:  # for a group of one it changes nothing
            chain.append(chain[-1])
        else:
            return chain[0]
    merged, expanded, single, source = map(shape_of, chain)
    if len(source) != 4 or len(expanded) != 5:
        return chain[0]
    batch, heads, *rest = source
    group = expanded[2]
    wanted = (batch, heads * group, *rest), (batch, heads, group, *rest), (batch, heads, 1, *rest)
    return chain[-1] if known_equal((merged, expanded, single), wanted) else chain[0]


def attention_at(node: Node) -> Attention | None:
    if packet_of(node) not in ATTENTION or not (result := only_result(node)):
        return None
    given = arguments(node)
    if given["is_causal"] or given["dropout_p"] or value_of(given["query"]).dim() != 4:
        return None
    key, value = unrepeated(given["key"]), unrepeated(given["value"])
    q, k, v = map(shape_of, (given["query"], key, value))
    if not len(k) == len(v) == 4 or is_dynamic((q[1], k[1], q[3])) or not k[1] or q[1] % k[1]:
        return None
    if not known_equal((*k[:2], k[0], k[3]), (*v[:2], q[0], v[3])):
        return None
    mask = given.get("attn_mask", given.get("attn_bias"))
    return Attention(result, given["query"], key, value, mask, given["scale"])


def only_result(node: Node) -> Node | None:
    """The kernels return statistics too."""
    if isinstance(value_of(node), torch.Tensor):
        return node
    read = [user for user in node.users if user.users or user.target is not operator.getitem]
    return read[0] if len(read) == 1 and read[0].args[1:] == (0,) else None


def regrouped(x: torch.Tensor, heads: int) -> torch.Tensor:
    """Reshapes [batch, heads, rows, width] to that many heads, changing the rows to match."""
    batch, before, rows, width = x.shape
    if heads == (before := int(before)):
        return x
    rows = rows * (before // heads) if heads < before else rows // (heads // before)
    return x.reshape(batch, heads, rows, width)
