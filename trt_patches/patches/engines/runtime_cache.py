"""Keeps the saving of an engine's kernels out of traces.

The kernels are saved when the engine is garbage-collected, which can happen during any trace.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.patching.case import Case, Compile, Function
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.pytorch import real_tensors, without_function_modes

PATCH = Patch(
    fault="On TensorRT-RTX, an earlier engine that is garbage-collected during an export saves its "
    "kernels into that graph, and the export can crash.",
    fix="Saves the kernels outside the trace.",
    first="2.13",
    symptoms=("of Node '_assert_tensor_metadata_default' was used before it has been defined",),
)


def _save(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with without_function_modes(), real_tensors():
        return inner(*args, **kwargs)


def not_needed() -> str | None:
    return None if upstream.has("runtime_cache") else "this build saves no kernels by itself"


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("runtime_cache").save_to_stream, _save)


def _leaves_no_trace(case: Case, compile: Compile) -> str | None:
    if not upstream.has("runtime_cache"):
        return None
    cache = upstream.hook("runtime_cache")()

    def interrupted(x: torch.Tensor) -> Any:
        cache.save_to_stream(io.BytesIO())
        return case.model(x)

    graph = torch.export.export(Function(interrupted), case.samples[0]).graph
    strays = [node for node in graph.nodes if node.op == "call_function"][:-1]
    return f"the graph has gained {strays}" if strays else None


def cases() -> list[Case]:
    sample = (torch.ones(2),)
    return [Case("kernels saved during an export", torch.neg, [sample], inspect=_leaves_no_trace)]
