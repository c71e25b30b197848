"""Why a CUDA graph could not stand in for a module's call. A graph repeats only work on the GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.families import packets
from trt_patches.fx.marks import STATE, WRITES
from trt_patches.fx.nodes import (
    constant_of,
    describe,
    draws_random_numbers,
    nodes_of,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.pipeline.outline import engine_calls
from trt_patches.upstream import cudagraphs
from trt_patches.upstream.contexts import takes_other_contexts
from trt_patches.upstream.pytorch import OpOverload, hint_of, schema_of, tree_leaves

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_WAITING = packets("item _local_scalar_dense equal is_nonzero histc _linalg_check_errors")


def obstacle(module: GraphModule, is_asked_for: bool) -> str | None:
    """`is_asked_for` says that the user has enabled CUDA graphs, and so vouches for the module."""
    return next(_obstacles(module, is_asked_for), None)


def is_harmless(module: GraphModule) -> bool:
    """Whether no call can leave a trace. In PyTorch, a bad index would make CUDA unusable."""
    calls = [node for node in nodes_of(module) if isinstance(node.target, OpOverload)]
    takes_indices = any(not x.is_floating_point() for n in calls for x in tensors_of(n.args))
    asserts = any("assert" in str(node.target) and tensors_of(node.args) for node in calls)
    return not (takes_indices or asserts or module.meta.get(WRITES) or module.meta.get(STATE))


def _obstacles(module: GraphModule, is_asked_for: bool) -> Iterator[str]:
    knows_writes = WRITES in module.meta
    if not (calls := engine_calls(module)):
        yield "it has no engine"
    if torch.cuda.get_allocator_backend() != "native":
        yield "PyTorch does not use its own allocator"
    for node, engine in calls:
        if not hasattr(engine, "settings"):
            yield f"{node.target} is not an engine"
        if reason := cudagraphs.why_not_capturable(engine):
            yield f"{node.target} {reason}"
        if cudagraphs.is_refittable(engine) and not is_asked_for:
            yield f"{node.target} can be refitted"
        if getattr(engine, "aliased_io", None) and not knows_writes:
            yield f"{node.target} writes to its inputs"
        if _has_numbers(node):
            yield f"{node.target} returns a size"
        if _has_numbers(node.args) and not takes_other_contexts(engine):
            yield f"{node.target} takes a size from Python"
    for node in nodes_of(module):
        if reason := _reason(node, is_asked_for, knows_writes):
            yield f"{describe(node) if node.op == 'call_function' else node.name} {reason}"


def _has_numbers(nodes: Any) -> bool:
    return any(isinstance(value, _NUMBERS) for value in tree_leaves(value_of(nodes)))


def _reason(node: Node, is_asked_for: bool, knows_writes: bool) -> str | None:
    held = tensors_of(constant_of(node)) if node.op == "get_attr" else []
    if any(tensor.layout != torch.strided for tensor in (*held, *tensors_of(node))):
        return "is sparse"
    if node.op == "placeholder":  # the inputs are judged at each call
        return None
    if any(not tensor.is_cuda for tensor in tensors_of(node)):
        return "is on the CPU"
    if packet_of(node) in _WAITING or any(map(_depends_on_data, _sizes(node))):
        return "waits for the GPU"
    if node.op != "call_function":
        return None
    if not isinstance(node.target, OpOverload):
        return "is control flow" if hasattr(node.target, "namespace") else None
    if packet_of(node) is torch.ops.aten.as_strided:
        return "depends on the layout of its input"
    if draws_random_numbers(node):
        return "draws random numbers"
    if schema_of(node.target).is_mutable and not knows_writes:
        return "writes in place"
    is_known = node.target.namespace in ("aten", "prims") or is_asked_for
    return None if is_known else "is a custom operator, which may do work on the host"


def _sizes(node: Node) -> list[Any]:
    values = tree_leaves(node.meta.get("val"))
    return [n for x in values for n in (x.shape if isinstance(x, Tensor) else [x])]


def _depends_on_data(size: Any) -> bool:
    return isinstance(size, (torch.SymInt, torch.SymFloat)) and hint_of(size) is None
