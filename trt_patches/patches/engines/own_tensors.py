"""Keeps the tensors that a compiled module holds out of reach of its caller and of the model."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import warn
from trt_patches.fx.marks import MOVES_A_RESULT, STATE
from trt_patches.fx.nodes import constant_of, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter
from trt_patches.upstream.pytorch import attribute_entries, tree_leaves

PATCH = Patch(
    fault="A result that does not depend on the inputs, such as `torch.zeros(4)`, is one tensor "
    "for all calls, so a write to it changes every later answer. Parts in PyTorch go on reading "
    "the model's weights, so after a change to the model they no longer fit those in the engines.",
    fix="Returns a copy of such a result, and gives those parts their own weights.",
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


def _address(x: Any) -> int:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return int(x.untyped_storage().data_ptr()) if is_plain else 0


def _own_weights(proceed: Proceed, call: Arguments) -> Any:
    """A refit gives new weights only to engines, so there the other parts follow the model."""
    compiled, program = proceed(call), call["exported_program"]
    if not (isinstance(compiled, GraphModule) and call.get("immutable_weights", True)):
        return compiled
    theirs = {*map(_address, (program.state_dict | program.constants).values())} - {0}
    copy_of = functools.cache(_copy)
    for part in (m for m in compiled.modules() if isinstance(m, GraphModule)):
        for table, name in attribute_entries(part):
            if _address(table[name]) in theirs:
                compilation.note(__name__)
                table[name] = copy_of(table[name])
    return compiled


def _copy(weight: Tensor) -> Tensor:
    with torch.inference_mode(False):
        try:
            copy = weight.detach().clone()
        except torch.OutOfMemoryError:
            warn("there is no room to copy a weight, so the compiled module shares the model's")
            return weight
        is_parameter = isinstance(weight, torch.nn.Parameter)
        return torch.nn.Parameter(copy, weight.requires_grad) if is_parameter else copy


def install(edits: Edits) -> None:
    around(edits, "compile_module", _copy_constant_results)
    enter(edits, ["dynamo.compile"], _own_weights)


def _starts_anew(case: Case, compile: Compile) -> str | None:
    compiled, [x] = compile(case), case.samples[0]
    compiled(x)[1].add_(1)
    return "a write to one result changes the next" if compiled(x)[1].any() else None


def _keeps_its_weights(case: Case, compile: Compile) -> str | None:
    [x] = case.samples[0]
    model = torch.nn.Linear(4, 4, device=x.device).requires_grad_(False)
    program, want = torch.export.export(model, (x,)), model(x)
    compiled = upstream.hook("dynamo.compile")(program, inputs=[x], **case.options)
    model.bias.add_(1)
    return None if torch.allclose(compiled(x), want) else "it follows a change to the model"


def cases() -> list[Case]:
    def with_a_total(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.sin(), x.new_zeros(4)

    samples, in_pytorch = rows()[:1], {"min_block_size": 9}
    return [
        Case("a result that is constant", with_a_total, samples, inspect=_starts_anew),
        Case("a changed model", torch.neg, samples, None, in_pytorch, inspect=_keeps_its_weights),
    ]
