"""Keeps what it would compute wrongly out of the kernel of a product or a convolution.

TensorRT-RTX may fuse a cast or a power there, as it does before a transposition. That kernel
miscasts to integers, has no type for booleans, gives NaN for a negative base, and takes a constant
base for the exponent.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Graph, Node

from trt_patches import upstream
from trt_patches.fx.barriers import behind_a_selection
from trt_patches.fx.epilogues import is_a_product, is_pointwise
from trt_patches.fx.families import VIEWS, packets
from trt_patches.fx.nodes import downstream, makes_floats, packet_of, value_of
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Match, Purpose, Rule, rewrite, route

PATCH = Patch(
    fault="On TensorRT-RTX, a power or a cast to integers that follows a product or a convolution "
    "can give wrong values. With a cast to booleans there, the engine does not start.",
    fix="Computes them in a kernel of their own.",
    symptoms=("Myelin type has not been implemented",),
)

_CASTING = packets("_to_copy copy cumsum cumprod sum prod slice_scatter select_scatter index_put")


def _results_of_products(graph: Graph) -> list[Node]:
    """With all that an epilogue can make of them. TensorRT drops views that change nothing."""
    return downstream(graph.nodes, is_a_product, lambda n: is_pointwise(n) or packet_of(n) in VIEWS)


def _is_wrong_in_an_epilogue(node: Node) -> bool:
    if packet_of(node) is torch.ops.aten.pow:  # a square becomes a multiplication
        return bool(node.args[1] != 2)
    return packet_of(node) in _CASTING and not makes_floats(node)


def _check(result: Node) -> Match | None:
    if not (isinstance(x := value_of(result), Tensor) and x.is_floating_point()):
        return None
    readers = [user for user in result.users if _is_wrong_in_an_epilogue(user)]
    return Match(result, readers=readers) if readers else None


RULE = Rule(_results_of_products, _check, behind_a_selection, Purpose.GUARD)


def not_needed() -> str | None:
    return None if upstream.is_rtx() else "only TensorRT-RTX is known to have the fault"


def install(edits: Edits) -> None:
    rewrite(edits, route.GUARD_LOWERED, RULE)


def cases() -> list[Case]:
    sample = (torch.randint(-1, 2, (64, 64)).half() / 2,)
    return [
        Case("a product as integers", lambda x: (x @ x).int().mT, [sample], needs_gpu=True),
        Case("a product as booleans", lambda x: (x @ x).bool().mT, [sample], needs_gpu=True),
        Case("the cube of a product", lambda x: ((x @ x) ** 3).mT, [sample], needs_gpu=True),
    ]
