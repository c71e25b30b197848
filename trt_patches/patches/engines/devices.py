"""Keeps each tensor that enters or leaves an engine where the model has it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.marks import MOVES_A_RESULT
from trt_patches.fx.nodes import tensors_of, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.pytorch import tree_leaves

PATCH = Patch(
    fault="A tensor that the model makes on the CPU, or moves there, is on the GPU when an engine "
    "returns it. The C++ runtime gives wrong values for inputs that are not contiguous, and fails "
    "on an input that is on the CPU.",
    fix="Moves such a result back, and gives the C++ runtime contiguous tensors on its own GPU.",
    reports=("https://github.com/pytorch/TensorRT/pull/4247",),
)

Inner = Callable[..., Any]


class _Outputs(WeakKeyDictionary[Any, list[Any]]):
    """The example values of each engine's outputs."""


def _convert(inner: Inner, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    recorded = tree_leaves(value_of(module.graph.output_node().args))
    engine = inner(module, *args, **kwargs)
    if (outputs := compilation.held(_Outputs)) is not None:
        outputs[engine] = recorded
    return engine


def _compile(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A model that was exported wholly on the CPU is meant to run wholly on the GPU."""
    is_on_the_gpu = any(tensor.is_cuda for tensor in tensors_of(list(gm.graph.nodes)))
    if compilation.held(_Outputs) is not None or not is_on_the_gpu:
        return inner(gm, *args, **kwargs)
    with compilation.holding(outputs := _Outputs()):
        compiled = inner(gm, *args, **kwargs)
    if isinstance(compiled, GraphModule):
        for call in compiled.graph.find_nodes(op="call_module"):
            for node, value in _results(call, outputs.get(compiled.get_submodule(call.target), [])):
                if isinstance(value, Tensor) and value.device.type == "cpu":
                    _move_back(node, value)
        compiled.recompile()
    return compiled


def _results(call: Node, recorded: list[Any]) -> list[tuple[Node, Any]]:
    if len(recorded) == 1:
        return [(call, recorded[0])]
    picks = [user for user in call.users if user.target is operator.getitem and recorded]
    return [(pick, recorded[value_of(pick.args[1])]) for pick in picks]


def _move_back(node: Node, value: Tensor) -> None:
    readers = [u for u in node.users if u.op != "call_module" or not stock.is_engine(str(u.target))]
    if not readers:
        return
    compilation.note(__name__)
    with node.graph.inserting_after(node):
        to: dict[str, Any] = {"device": value.device}
        moved = node.graph.call_function(torch.ops.aten._to_copy.default, (node,), to)
    moved.meta = {"val": value, MOVES_A_RESULT: True}
    for reader in readers:
        reader.replace_input_with(node, moved)


def _forward(inner: Inner, module: Any, *inputs: Any) -> Any:
    """The runtime's own contiguous copies are freed before the engine has read them."""
    if not stock.uses_cpp_runtime(module):
        return inner(module, *inputs)
    return inner(module, *[_bindable(x, module) if isinstance(x, Tensor) else x for x in inputs])


def _bindable(x: Tensor, module: Any) -> Tensor:
    return (x if x.is_cuda else x.to(stock.device_of(module.settings))).contiguous()


def install(edits: Edits) -> None:
    around(edits, "convert_module", _convert)
    around(edits, "compile_module", _compile)
    around(edits, "call_engine", _forward)


def _stays_on_the_cpu(case: Case, compile: Compile) -> str | None:
    _, places = compile(case)(*case.samples[0])
    return None if places.device.type == "cpu" else f"it is on {places.device}"


def cases() -> list[Case]:
    return [
        Case(
            "a result on the CPU",
            lambda x: (x * 2, torch.arange(x.shape[0]) * 2),
            rows(),
            length(64),
            needs_gpu=True,
            inspect=_stays_on_the_cpu,
        )
    ]
