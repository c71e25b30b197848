"""Runs the nodes that could not be converted or built in PyTorch, and the rest in engines."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.fallback import keep_in_pytorch
from trt_patches.conversion.operands import as_tensor as as_tensor
from trt_patches.conversion.operands import engine_dtype as engine_dtype
from trt_patches.conversion.register import Call as Call
from trt_patches.conversion.register import current_net as current_net
from trt_patches.conversion.register import register as register
from trt_patches.errors import LOG as LOG
from trt_patches.errors import ConversionError, strict, warn
from trt_patches.fx.emit import emit as emit
from trt_patches.fx.families import ATTENTION as ATTENTION
from trt_patches.fx.families import overloads as overloads
from trt_patches.fx.families import packets as packets
from trt_patches.fx.nodes import arguments as arguments
from trt_patches.fx.nodes import bounds as bounds
from trt_patches.fx.nodes import describe, named_in
from trt_patches.fx.nodes import is_dynamic as is_dynamic
from trt_patches.fx.nodes import known_equal as known_equal
from trt_patches.fx.nodes import packet_of as packet_of
from trt_patches.fx.nodes import tensors_of as tensors_of
from trt_patches.fx.nodes import value_of as value_of
from trt_patches.network import BYTES as BYTES
from trt_patches.network import HALVES as HALVES
from trt_patches.network import HELD as HELD
from trt_patches.network import MAX_RANK as MAX_RANK
from trt_patches.network import Dim as Dim
from trt_patches.network import Size as Size
from trt_patches.network import Tensor as Tensor
from trt_patches.network import accumulator as accumulator
from trt_patches.network import broadcast_shapes as broadcast_shapes
from trt_patches.network import ceil_div as ceil_div
from trt_patches.network import concat as concat
from trt_patches.network import constant as constant
from trt_patches.network import full as full
from trt_patches.network import highest as highest
from trt_patches.network import iota as iota
from trt_patches.network import is_static as is_static
from trt_patches.network import lowest as lowest
from trt_patches.network import maximum as maximum
from trt_patches.network import minimum as minimum
from trt_patches.network import product as product
from trt_patches.network import same as same
from trt_patches.network import scalar as scalar
from trt_patches.network import take as take
from trt_patches.network import take_along as take_along
from trt_patches.network import where as where
from trt_patches.network import wrap as wrap
from trt_patches.patching.case import Case as Case
from trt_patches.patching.case import Compile as Compile
from trt_patches.patching.case import batch_and_length as batch_and_length
from trt_patches.patching.case import grids as grids
from trt_patches.patching.case import length as length
from trt_patches.patching.case import rows as rows
from trt_patches.patching.context import bound_to
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream import interpreter
from trt_patches.upstream.partitioning import always_partition as always_partition
from trt_patches.upstream.partitioning import forget_partition
from trt_patches.upstream.pytorch import limit_symbol
from trt_patches.upstream.pytorch import real_tensors as real_tensors
from trt_patches.upstream.pytorch import tree_leaves as tree_leaves
from trt_patches.upstream.pytorch import tree_map_only as tree_map_only
from trt_patches.upstream.registry import change_decompositions as change_decompositions
from trt_patches.upstream.registry import decompose_first as decompose_first

from . import detection
from .bisection import first_failing
from .models import cases as cases
from .splice import Split, splice

PATCH = Patch(
    fault="A converter that raises or a build that fails stops the compile. After an error that "
    "TensorRT only logs, or a result of the wrong shape or type, the engine can be wrong.",
    fix="Runs just those nodes in PyTorch, with a warning.",
)

Inner = Callable[..., Any]
_FAILED = "trt_patches_failed"  # in a node's meta: the cause
_MOST_SEARCHES = 8  # beyond that, the fault is hardly one node's
_MOST_SHOWN = 5


@dataclass
class _Compile:
    causes: dict[Node, str] = field(default_factory=dict)
    searches: int = 0


_current: ContextVar[_Compile | None] = ContextVar("compile", default=None)


def _compile(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    outer = _current.get()
    state = outer or _Compile()
    with bound_to(_current, state):
        compiled = inner(*args, **kwargs)
    if state.causes:
        splice(compiled)
        if outer is None:
            warn(_report(state.causes))
    return compiled


def _report(causes: Mapping[Node, str]) -> str:
    lines = [f"\n  {describe(node)}: {cause}" for node, cause in causes.items()]
    more = f"\n  and {len(lines) - _MOST_SHOWN} more" if len(lines) > _MOST_SHOWN else ""
    return (
        f"after a failure in TensorRT, these nodes run in PyTorch:{''.join(lines[:_MOST_SHOWN])}"
        f"{more}\nTo say so for their operators, pass {detection.setting(causes)}"
    )


def _convert(inner: Inner, module: GraphModule, inputs: Any, settings: Any, **rest: Any) -> Any:
    state = _current.get()
    try:
        return inner(module, inputs, settings=settings, **rest)
    except ConversionError as error:
        must_raise = settings.require_full_compilation or settings.pass_through_build_failures
        if state is None or must_raise or strict() or detection.is_fatal(error):
            raise
        causes, said = getattr(error, "causes", None), str(error)

    def builds(part: GraphModule) -> bool:
        try:
            inner(part, inputs, settings=settings, **rest | {"engine_cache": None})
        except Exception as error:
            if detection.is_fatal(error):
                raise
            return False
        return True

    causes = causes or _blamed_for_a_build(state, module, said, builds)
    for node, cause in causes.items():
        node.meta[_FAILED] = cause
    state.causes |= causes
    return Split(_split(module, inputs, settings, rest.get("engine_cache")))


def _blamed_for_a_build(
    state: _Compile, module: GraphModule, said: str, builds: Callable[[GraphModule], bool]
) -> dict[Node, str]:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    cause = said.partition("\n")[0][:500]
    blamed = named_in(said, calls)
    if len(blamed) != 1 or "ForeignNode" in said:  # a fused kernel is named after its two ends
        state.searches += 1
        blamed = calls if state.searches > _MOST_SEARCHES else [first_failing(module, builds)]
    return dict.fromkeys(blamed, cause)


def _split(module: GraphModule, inputs: Any, settings: Any, cache: Any) -> GraphModule:
    """Compiles the partition as a model of its own, for the same ranges."""
    for size, (_, _, most) in interpreter.profile_of(module, inputs):
        limit_symbol(size, most)
    forget_partition(module)
    output = module.graph.output_node()
    if isinstance(output.args[0], Node):  # a partition returns one result bare, and a model never
        output.args = (output.args,)
        module.recompile()
    settings = copy.copy(settings)
    settings.min_block_size = 1
    parts: GraphModule = upstream.hook("compile_module")(module, inputs, {}, settings, cache)
    return parts


def _has_failed(node: Node, settings: Any) -> str | None:
    cause: str | None = node.meta.get(_FAILED)
    return cause


def install(edits: Edits) -> None:
    upstream.hook("unsupported")
    interpreter.observe(edits)
    keep_in_pytorch(edits, _has_failed)
    edits.intercept(upstream.hook("interpreter").run_node, detection.run_node)
    edits.intercept(upstream.hook("define_network"), detection.define_network)
    edits.intercept(upstream.hook("interpreter").run, detection.build)
    edits.intercept(upstream.hook("dynamo.convert"), detection.serialize)
    edits.intercept(upstream.hook("convert_module"), _convert)
    edits.intercept(upstream.hook("compile_module"), _compile)
