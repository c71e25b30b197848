"""Clones, casts, sizes and outputs at the edge of an engine."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.register import Call, current_net, register
from trt_patches.fx.nodes import value_of
from trt_patches.network import HELD, Tensor, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around
from trt_patches.upstream import interpreter
from trt_patches.upstream.compiled import is_engine
from trt_patches.upstream.pytorch import tree_leaves

PATCH = Patch(
    fault="A clone or cast at the edge of an engine aborts the build or falls back, and a float "
    "or a comparison made from a size cannot leave an engine. Returning such a comparison crashes. "
    "Through 2.14 a scalar output gains an axis, a size reaches PyTorch as a tensor, and an output "
    "that repeats or is an input is lost.",
    fix="Converts such clones and casts, and gives every output a tensor of its own, with "
    "PyTorch's type and rank.",
    symptoms=(
        "Expected a value of type 'number' for argument",
        "Found invalid tensor type <class 'torch.SymBool'>",
        "aten::clone not currently supported!",
        "'NoneType' object has no attribute 'target'",
    ),
    reports=("https://github.com/pytorch/TensorRT/issues/4614",),
)

# The parts of a partition that was split again already read their sizes with `item`.
_TAKE_RESULTS = operator.getitem, torch.ops.aten.item.default
_UNTYPED = {torch.SymFloat: "float32", torch.SymBool: "bool"}


def same_values(call: Call, x: Tensor, **options: Any) -> Tensor:
    """Every result is cast to PyTorch's type on its way out, so nothing is left to do."""
    return x


def _only_moves(node: Node, settings: Any) -> str | None:
    """Whether a cast only changes the device.

    One that also changes the type is accepted, since the upstream converter takes it inside an
    engine.
    """
    moves = value_of(node).device != value_of(node.args[0]).device
    return "it moves a tensor to another device" if moves and "dtype" not in node.kwargs else None


def _distinct_outputs(
    inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any
) -> Any:
    """An output needs a tensor of its own, of the promised type and rank."""
    outputs = list(args[0]) if isinstance(args[0], (list, tuple)) else [args[0]]
    net = current_net("output")
    dtypes = interpreter.output_dtypes(owner)
    recorded = tree_leaves(value_of(owner.module.graph.output_node().args))
    taken = interpreter.aliased_tensors(owner)
    for number, raw in enumerate(outputs):
        if not isinstance(raw, trt.ITensor):
            continue
        tensor = wrap(net, raw)
        if dtypes and len(dtypes) == len(outputs) and dtypes[number] in HELD and tensor.is_held:
            tensor = tensor.cast(dtypes[number])
        if (
            tensor.may_be_single
            and len(recorded) == len(outputs)
            and getattr(recorded[number], "ndim", 1) == 0
        ):
            tensor = tensor.reshape(())
        if tensor.raw.is_network_input or any(tensor.raw is other for other in taken):
            tensor = tensor.copy()
        compilation.note(__name__, tensor.raw is not raw)
        outputs[number] = tensor.raw
        taken.append(tensor.raw)
    return inner(owner, target, (tuple(outputs),), kwargs)


def _with_numbers(inner: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Upstream gives no type to an output such as `x.shape[0] ** 0.5` or `x.shape[0] == 1`."""
    dtypes = list(inner(module, *args, **kwargs))
    values = [x for x in tree_leaves(value_of(module.graph.output_node().args)) if x is not None]
    untyped = {i: _UNTYPED[type(x)] for i, x in enumerate(values) if type(x) in _UNTYPED}
    if untyped and len(dtypes) + len(untyped) == len(values):
        compilation.note(__name__)
        for place, name in untyped.items():
            dtypes.insert(place, getattr(upstream.hook("dtype"), name))
    return dtypes


def _with_truths(inner: Callable[..., Any], value: Any) -> Any:
    """Upstream lists the types of a graph's inputs and outputs, not of `size > 1` or a str."""
    compilation.note(__name__, is_truth := isinstance(value, torch.SymBool))
    return torch.bool if is_truth else inner(None if isinstance(value, str) else value)


def _sizes_as_numbers(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An engine hands a size over as a tensor, which PyTorch takes for a number only sometimes."""
    gm = inner(*args, **kwargs)
    for node in list(gm.graph.nodes) if isinstance(gm, GraphModule) else ():
        if node.op == "call_module" and isinstance(
            part := gm.get_submodule(node.target), GraphModule
        ):
            wanted = dict(zip(node.args, part.graph.find_nodes(op="placeholder"), strict=False))
        elif node.op in ("call_function", "output") and node.target not in _TAKE_RESULTS:
            wanted = {source: source for source in node.all_input_nodes}
        else:
            continue
        for source, record in wanted.items():
            if (
                isinstance(_recorded(record), (torch.SymInt, *_UNTYPED))
                and _from_engine(source)
                and not _from_engine(node)
            ):
                with gm.graph.inserting_before(node):
                    number = gm.graph.call_function(torch.ops.aten.item.default, (source,))
                number.meta["val"] = _recorded(record)
                node.replace_input_with(source, number)
                compilation.note(__name__)
                gm.recompile()
    return gm


def _recorded(node: Any) -> Any:
    """An engine call records a list of results, and the node that picks one has no metadata."""
    if node.target is operator.getitem and "val" not in node.meta:
        results = value_of(node.args[0])
        return results[node.args[1]] if isinstance(results, list) else None
    value = value_of(node)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _constants_aside(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """The upstream code assumes that every output is a node, but None and numbers are not."""
    outputs: Any = gm.graph.output_node().args[0]
    nodes = gm.graph.output_node().all_input_nodes
    if not nodes or isinstance(outputs, Node) or all(isinstance(o, Node) for o in outputs):
        return inner(gm, *args, **kwargs)
    gm.graph.output_node().args = (tuple(o for o in outputs if isinstance(o, Node)),)
    compilation.note(__name__)
    compiled = inner(gm, *args, **kwargs)
    output = compiled.graph.output_node()
    results = iter(tree_leaves(output.args))
    output.args = (tuple(next(results) if isinstance(o, Node) else o for o in outputs),)
    compiled.recompile()
    return compiled


def _compile(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _sizes_as_numbers(functools.partial(_constants_aside, inner), *args, **kwargs)


def _from_engine(node: Any) -> bool:
    node = node.args[0] if node.target is operator.getitem else node
    return node.op == "call_module" and is_engine(node.target)


def install(edits: Edits) -> None:
    # The upstream validators change their verdict once partitioning has put a node at an edge.
    aten = torch.ops.aten
    register(edits, aten.clone.default, same_values, stock=lambda node: True, any_volume=True)
    register(
        edits,
        aten._to_copy.default,
        same_values,
        _only_moves,
        stock=lambda node: True,
        any_volume=True,
    )
    edits.intercept(upstream.hook("interpreter").output, _distinct_outputs)
    edits.intercept(upstream.hook("output_dtypes"), _with_numbers)
    edits.intercept(upstream.hook("recorded_dtype"), _with_truths)
    if not upstream.does("sizes as engine outputs"):
        around(edits, "compile_module", _compile)


def _twice(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    y = x.relu()
    return y, y.clone(), x.clone()


def _steps(x: torch.Tensor) -> torch.Tensor:
    return torch.arange(x.shape[0], dtype=torch.float16, device=x.device) * 2


def cases() -> list[Case]:
    return [
        Case("outputs that are clones", _twice, rows()[:1]),
        Case(
            "a size that leaves the engine",
            _steps,
            rows(),
            length(64),
            {"torch_executed_ops": {torch.ops.aten.arange.start_step}},
            may_fall_back=True,
        ),
        Case(
            "a clone between fall-backs",
            lambda x: (x.sin().clone(memory_format=torch.contiguous_format).sin(), x * 2),
            rows(),
            length(),
            {"torch_executed_ops": {torch.ops.aten.sin.default}},
            may_fall_back=True,
        ),
        Case("a scalar output", lambda x: x.sum() + 1, rows()[:1]),
    ]
