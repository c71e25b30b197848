"""Torch-TensorRT's process-wide CUDA graph mode, and which engines can be captured."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .compiled import allocates_outputs, uses_cpp_runtime
from .contexts import takes_other_contexts
from .names import hook

# The attributes of an engine module that are replaced whenever its execution context is.
ENGINE_STATE = (
    "engine",
    "context",
    "_runtime_settings",
    "profiling_enabled",
    "dynamically_allocate_resources",
)


def capture_whole_modules() -> None:
    """Engines then make no graphs of their own. Leaving `enable_cudagraphs` undoes it."""
    state = hook("cuda_graph_state")
    state._PY_RT_CUDAGRAPHS = state.CudaGraphsMode.WHOLE_GRAPH_CUDAGRAPHS
    if hook("features").torch_tensorrt_runtime:
        torch.ops.tensorrt.set_cudagraphs_mode(state._PY_RT_CUDAGRAPHS)


def capture_each_engine() -> None:
    hook("cuda_graph_state").set_cudagraphs_mode(True)


def mode_queries() -> tuple[Callable[[], bool], Callable[[], bool]]:
    """One says whether the user asks for graphs of whole modules, and one of single engines."""
    state = hook("cuda_graph_state")
    return state.get_whole_cudagraphs_mode, state.get_cudagraphs_mode


def is_refittable(engine_module: Any) -> bool:
    return not engine_module.settings.immutable_weights


def why_not_capturable(engine_module: Any) -> str | None:
    settings, engine = engine_module.settings, getattr(engine_module, "engine", None)
    runtime = getattr(engine_module, "runtime_settings", settings)
    owners = engine_module, engine, settings

    def has(*names: str) -> bool:
        return any(getattr(owner, name, False) for owner in owners for name in names)

    if allocates_outputs(engine_module) or has("use_output_allocator_outputs"):
        return "allocates its outputs as it runs"
    if not getattr(engine_module, "is_capturable", True):
        return "could not be captured when it was saved, or takes a size"
    if has("enable_weight_streaming", "dynamically_allocate_resources"):
        return "moves its memory between calls"
    if has("profiling_enabled", "use_pre_allocated_outputs", "requires_native_multidevice"):
        return "is profiled, keeps its outputs or spans several GPUs"
    if getattr(engine, "num_optimization_profiles", 1) != 1:
        return "has several profiles"
    has_own_graph = getattr(runtime, "cuda_graph_strategy", "disabled") != "disabled"
    if has_own_graph and not takes_other_contexts(engine_module):
        return "makes a CUDA graph of its own"
    return None


def context_counter(engine_module: Any) -> Callable[[], int] | None:
    """From 2.13 the C++ runtime replaces its execution context when its settings change."""
    is_cpp = uses_cpp_runtime(engine_module)
    return getattr(engine_module.engine, "num_execution_contexts_created", None) if is_cpp else None
