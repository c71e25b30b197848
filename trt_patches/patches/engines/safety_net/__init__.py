"""Falls back to PyTorch for nodes that fail to convert or build, and keeps the rest in engines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import ConversionError, warn
from trt_patches.fx.nodes import describe
from trt_patches.mending.partition import Partition
from trt_patches.mending.policy import must_raise
from trt_patches.mending.search import first_failing, named_in
from trt_patches.mending.splice import Split, splice
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around, enter, keep_in_pytorch, leave_to_pytorch, observe, route
from trt_patches.upstream.compiled import could_not_start

from . import detection
from .models import cases as cases

PATCH = Patch(
    fault="A converter that raises or a build that fails stops the compile. After an error that "
    "TensorRT only logs, or a result of the wrong shape or type, the engine can be wrong.",
    fix="Runs just the failing nodes in PyTorch, with a warning.",
)

Inner = Callable[..., Any]
_MOST_SEARCHES = 8  # after this many, the fault is unlikely to be in a single node
_MOST_SHOWN = 5


@dataclass
class _Compile:
    causes: dict[Node, str] = field(default_factory=dict)
    searches: int = 0


def _compile(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    outer = compilation.held(_Compile)
    state = outer or _Compile()
    with compilation.holding(state):
        compiled = inner(*args, **kwargs)
    if state.causes:
        compilation.note(__name__)
        splice(compiled)
        if outer is None:
            warn(_report(state.causes))
    return compiled


def _report(causes: Mapping[Node, str]) -> str:
    lines = [f"\n  {describe(node)}: {cause}" for node, cause in causes.items()]
    more = f"\n  and {len(lines) - _MOST_SHOWN} more" if len(lines) > _MOST_SHOWN else ""
    where = (
        "trt_patches" if any(c.startswith(detection.OURS) for c in causes.values()) else "TensorRT"
    )
    return (
        f"after a failure in {where}, these nodes run in PyTorch:{''.join(lines[:_MOST_SHOWN])}"
        f"{more}\nTo say so for their operators, pass {detection.setting(causes)}"
    )


def _convert(inner: Inner, module: GraphModule, inputs: Any, settings: Any, **rest: Any) -> Any:
    state, partition = (
        compilation.held(_Compile),
        Partition(module, inputs, settings, rest.get("engine_cache")),
    )
    spare = state and partition.copy()  # a build that succeeds deletes the folded weights
    try:
        return inner(module, inputs, settings=settings, **rest)
    except Exception as error:
        is_tensorrts = isinstance(error, ConversionError) or could_not_start(error)
        if state is None or not is_tensorrts or must_raise(settings) or detection.is_fatal(error):
            raise
        causes, said = getattr(error, "causes", None), str(error)
    partition = spare if spare and not causes else partition
    causes = causes or _blamed_for_a_build(state, partition, said, inner)
    for node, cause in causes.items():
        leave_to_pytorch([node], cause)
    state.causes |= causes
    return Split(partition.split())


def _blamed_for_a_build(
    state: _Compile, partition: Partition, said: str, convert: Inner
) -> dict[Node, str]:
    nodes = partition.operators

    def fails(count: int) -> bool:
        try:
            partition.part(nodes[:count])[0].build(convert)
        except Exception as error:
            if detection.is_fatal(error):
                raise
            return True
        return False

    calls = [node for node in partition.module.graph.nodes if node.op == "call_function"]
    blamed = named_in(said, calls)
    if len(blamed) != 1 or "ForeignNode" in said:  # a fused kernel is named after its two ends
        state.searches += 1
        blamed = calls if state.searches > _MOST_SEARCHES else [first_failing(nodes, fails).node]
    return dict.fromkeys(blamed, said.partition("\n")[0][:500])


def install(edits: Edits) -> None:
    upstream.hook("unsupported")
    observe(edits)
    keep_in_pytorch(edits)
    route.CONVERT.add(edits, detection.run_node, "run_node")
    edits.intercept(upstream.hook("define_network"), detection.define_network)
    around(edits, "build_engine", detection.build)
    enter(edits, ["dynamo.convert"], detection.serialize)
    around(edits, "convert_module", _convert)
    around(edits, "compile_module", _compile)
