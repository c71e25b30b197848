"""Gives a flattened module its signature and its ranges, and makes it an exported program."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram, ExportGraphSignature, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as specs
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.marks import REGION, SPANS
from trt_patches.fx.nodes import ranges_of, value_of
from trt_patches.fx.size_checks import assert_sizes
from trt_patches.upstream.pytorch import (
    bound,
    codegen_of,
    expression_of,
    tree_leaves,
    tree_structure,
    tree_unflatten,
    value_range,
)

from .flattening import Flattened

_ARGUMENTS: dict[Any, Any] = {
    Tensor: specs.TensorArgument,
    torch.SymInt: specs.SymIntArgument,
    torch.SymFloat: specs.SymFloatArgument,
    torch.SymBool: specs.SymBoolArgument,
}


def as_program(
    compiled: GraphModule, positional: int | None, keywords: Collection[str]
) -> ExportedProgram:
    """It takes that many inputs by position, or with None as many as it was compiled with."""
    flat, nesting = Flattened(compiled), codegen_of(compiled.graph).pytree_info
    if REGION in compiled.meta:
        assert_sizes(flat.graph, flat.inputs, compiled.meta[REGION])
    results: Any = flat.graph.output_node().args[0]
    for text in (y for y in results if isinstance(y, str)):
        raise ValueError(f"PyTorch cannot load a program that returns a string, such as {text!r}")
    inputs = [
        *(_held_spec(node, *held) for node, held in flat.held.items()),
        *(specs.InputSpec(specs.InputKind.USER_INPUT, _argument(x), None) for x in flat.inputs),
    ]
    outputs = [specs.OutputSpec(specs.OutputKind.USER_OUTPUT, _argument(y), None) for y in results]
    calls = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=_input_layout(nesting, positional, keywords),
        out_spec=tree_structure(_in_plain_containers(nesting.out_spec)),
        forward_arg_names=list(nesting.orig_args),
    )
    held = dict(flat.held.values())
    return ExportedProgram(
        root=flat.branches,
        graph=flat.graph,
        graph_signature=ExportGraphSignature(inputs, outputs),
        state_dict={name: x for name, x in held.items() if isinstance(x, Tensor)},
        constants={name: x for name, x in held.items() if not isinstance(x, Tensor)},
        range_constraints=_ranges(flat, compiled.meta.get(SPANS, {})),
        module_call_graph=[ModuleCallEntry("", calls)],
        verifiers=[upstream.hook("mutable_dialect")],
    )


def _argument(x: Any) -> Any:
    name, value = x.name if isinstance(x, Node) else "", value_of(x)
    kinds = (argument for kind, argument in _ARGUMENTS.items() if isinstance(value, kind))
    return next(kinds, lambda name: specs.ConstantArgument(name, value))(name)


def _held_spec(node: Node, name: str, held: Any) -> specs.InputSpec:
    if not isinstance(held, Tensor):
        return specs.InputSpec(specs.InputKind.CUSTOM_OBJ, node.meta["val"], name)
    if isinstance(held, torch.nn.Parameter):
        return specs.InputSpec(specs.InputKind.PARAMETER, _argument(node), name)
    return specs.InputSpec(specs.InputKind.BUFFER, _argument(node), name, persistent=True)


def _input_layout(nesting: Any, positional: int | None, keywords: Collection[str]) -> Any:
    if positional is None:
        return nesting.in_spec
    args, named = tree_unflatten([0] * nesting.in_spec.num_leaves, nesting.in_spec)
    values, names = [*args, *named.values()], [*nesting.orig_args[: len(args)], *named]
    if positional > len(names) or set(names[positional:]) != set(keywords):
        raise ValueError(
            f"save was given {positional} positional inputs and the keywords {list(keywords)}, but "
            f"the module takes {names}. It needs no inputs to be saved"
        )
    rest = dict(zip(names[positional:], values[positional:], strict=True))
    return tree_structure((tuple(values[:positional]), rest))


def _in_plain_containers(layout: Any) -> Any:
    """A value of that layout, with a dict for each class that the loading process could lack."""
    if layout.is_leaf():
        return 0
    children = [_in_plain_containers(child) for child in layout.children()]
    if layout.type in (list, tuple, torch.Size):
        return children if layout.type is list else tuple(children)
    kind = layout.context if layout.type is namedtuple else layout.type
    context = list(kind.__match_args__) if issubclass(kind, tuple) else layout.context
    # The context of a mapping is its keys, and that of a dataclass begins with its fields.
    for names in (context, *context) if isinstance(context, list) else ():
        is_keys = isinstance(names, list) and all(isinstance(n, (str, int)) for n in names)
        if is_keys and len(names) == len(children):
            return dict(zip(names, children, strict=True))
    return tuple(children)


def _sizes(nodes: Any) -> list[torch.SymInt]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    sizes = (n for value in values for n in getattr(value, "shape", [value]))
    return [n for n in sizes if isinstance(n, torch.SymInt) and expression_of(n).free_symbols]


def _ranges(flat: Flattened, spans: Any) -> dict[Any, Any]:
    """`spans` are those of the engines' profiles, which may start lower than the trace's."""
    ranges = {
        symbol: value_range(*spans[symbol]) if symbol in spans else ranges_of(size)[symbol]
        for size in _sizes(flat.graph.nodes)
        for symbol in expression_of(size).free_symbols
    }
    derived = map(expression_of, _sizes(flat.inputs))
    return {size: value_range(*bound(size, ranges)) for size in derived} | ranges
