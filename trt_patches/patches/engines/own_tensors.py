"""Keeps the tensors that a compiled module holds out of reach of its caller."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.marks import MOVES_A_RESULT, STATE
from trt_patches.fx.nodes import constant_of, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around
from trt_patches.upstream.pytorch import tree_leaves

PATCH = Patch(
    fault="A result that does not depend on the inputs, such as `torch.zeros(4)`, is one tensor "
    "for all calls, so a write to it changes every later answer.",
    fix="Returns a copy of such a result.",
    last="2.14",
)

Inner = Callable[..., Any]


def _held_behind(node: Any) -> Node | None:
    """The `get_attr` node whose memory a node's result may share, through views and parts."""
    place = 0
    if not isinstance(node, Node):
        return None
    if node.target is operator.getitem and isinstance(node.args[1], int):
        node, place = node.all_input_nodes[0], node.args[1]
    if node.op == "call_module" and isinstance(part := constant_of(node), GraphModule):
        return _held_behind(tree_leaves(part.graph.output_node().args)[place])
    if getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default:
        return _held_behind(node.args[0])
    return node if node.op == "get_attr" else None


def _copy_constant_results(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    gm = inner(*args, **kwargs)
    if not isinstance(gm, GraphModule):
        return gm
    output = gm.graph.output_node()
    for node in output.all_input_nodes:
        if (held := _held_behind(node)) and held.target not in gm.meta.get(STATE, ()):
            compilation.note(__name__)
            with gm.graph.inserting_before(output):
                copy = gm.graph.call_function(torch.ops.aten.clone.default, (node,))
            copy.meta[MOVES_A_RESULT] = True
            if isinstance(value := value_of(node), Tensor):
                copy.meta["val"] = value
            output.replace_input_with(node, copy)
            gm.recompile()
    return gm


def install(edits: Edits) -> None:
    around(edits, "compile_module", _copy_constant_results)


def _starts_anew(case: Case, compile: Compile) -> str | None:
    compiled, [x] = compile(case), case.samples[0]
    compiled(x)[1].add_(1)
    return "a write to one result changes the next" if compiled(x)[1].any() else None


def cases() -> list[Case]:
    def with_a_total(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.sin(), x.new_zeros(4)

    return [Case("a result that is constant", with_a_total, rows()[:1], inspect=_starts_anew)]
