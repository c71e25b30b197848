"""Lets a size be 0 where the tensor is only concatenated, as a growing KV cache is.

Export traces every size as at least 2, and profiles then start at 1. Since `min=0` is also the
default of a `Dim`, and some layers refuse an empty tensor, 0 is allowed only where no such layer
can get an empty tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim
from torch.fx import GraphModule, Node

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import is_dynamic, packet_of, ranges_of, tensors_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around, enter
from trt_patches.upstream.pytorch import expression_of, value_range

PATCH = Patch(
    fault="A size declared with `min=0` gets a profile that starts at 1, so a cache that grows "
    "cannot start empty.",
    fix="Starts the profile at 0 where the empty tensor is only concatenated.",
)

Inner = Callable[..., Any]
_ON_THE_WAY = packets("select permute _to_copy")  # from an input to the concatenation


def _declared_from_zero() -> set[Any]:
    call = compilation.current().calls.get("dynamo.compile")
    ranges = call["exported_program"].range_constraints if call else {}
    return {size for size, span in ranges.items() if span.lower == 0}


def _widen(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    inputs = tensors_of(list(gm.graph.find_nodes(op="placeholder")))
    sizes = {expression_of(n): n for tensor in inputs for n in tensor.shape if is_dynamic(n)}
    with Edits() as edits:
        for symbol in sizes.keys() & _declared_from_zero():
            if symbol.is_Symbol and all(_bears_zero(node, symbol) for node in gm.graph.nodes):
                compilation.note(__name__)
                ranges = ranges_of(sizes[symbol])
                edits.callback(ranges.__setitem__, symbol, ranges[symbol])
                ranges[symbol] = value_range(0, ranges[symbol].upper)
        return inner(gm, *args, **kwargs)


def _bears_zero(node: Node, symbol: Any) -> bool:
    if node.op == "output" or not _is_emptied(node, symbol):
        return True
    return (node.op == "placeholder" or packet_of(node) in _ON_THE_WAY) and all(
        packet_of(user) in {torch.ops.aten.cat, torch.ops.aten.sym_size, *_ON_THE_WAY}
        for user in node.users
    )


def _is_emptied(node: Node, symbol: Any) -> bool:
    """Whether it can be empty while the symbol is 0 and all others are 1."""
    sizes = (expression_of(n) for tensor in tensors_of(node) for n in tensor.shape if is_dynamic(n))
    try:
        return any(
            int(size.subs({s: int(s != symbol) for s in size.free_symbols})) <= 0
            for size in sizes
            if symbol in size.free_symbols
        )
    except (ZeroDivisionError, TypeError):  # it divides by the size
        return True


def install(edits: Edits) -> None:
    enter(edits, ["dynamo.compile"])
    around(edits, "compile_module", _widen)


def cases() -> list[Case]:
    return [
        Case(
            "a cache that starts empty",
            lambda past, new: torch.cat([past, new]).softmax(0),
            [(torch.randn(n, 4), torch.randn(2, 4)) for n in (3, 0)],
            ({0: Dim("past", min=0, max=8)}, None),
        )
    ]
