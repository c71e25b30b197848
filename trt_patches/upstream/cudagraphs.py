"""CUDA graphs: Torch-TensorRT's process-wide mode, and what can be captured."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .compiled import allocates_outputs
from .names import hook
from .versions import is_rtx


def capture_whole_modules() -> None:
    """Engines then make no graphs of their own. Leaving `enable_cudagraphs` undoes it."""
    state = hook("cuda_graph_state")
    state._PY_RT_CUDAGRAPHS = state.CudaGraphsMode.WHOLE_GRAPH_CUDAGRAPHS
    if hook("features").torch_tensorrt_runtime:
        torch.ops.tensorrt.set_cudagraphs_mode(state._PY_RT_CUDAGRAPHS)


def capture_each_engine() -> None:
    hook("cuda_graph_state").set_cudagraphs_mode(True)


def mode_query() -> Callable[[], bool]:
    """Says whether whole modules are to be captured."""
    query: Callable[[], bool] = hook("cuda_graph_state").get_whole_cudagraphs_mode
    return query


def may_capture(engine_module: Any, dynamic: bool) -> bool:
    """Whether an engine can be captured.

    It cannot if its memory or kernels can change after the capture, or if it makes its own CUDA
    graph.
    """
    settings = getattr(engine_module, "settings", None)
    runtime = getattr(engine_module, "runtime_settings", settings)
    moving = ("enable_weight_streaming", "dynamically_allocate_resources")
    kernels = getattr(runtime, "dynamic_shapes_kernel_specialization_strategy", "lazy")
    return not (
        allocates_outputs(engine_module)
        or any(getattr(settings, name, False) for name in moving)
        or (is_rtx() and dynamic and kernels == "lazy")
        or getattr(runtime, "cuda_graph_strategy", "disabled") != "disabled"
    )


def context_of(engine_module: Any) -> Any:
    """The Python runtime's execution context, which is replaced when its settings change."""
    engine = vars(engine_module).get("engine")
    return vars(engine).get("_context") if hasattr(engine, "has_context") else None


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """On the current stream. Unlike `torch.cuda.graph`, it neither waits for the GPU nor empties
    the allocator's cache, leaves other threads free, and leaves PyTorch usable if it fails."""
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # later versions have done it
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            with capturing(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()):
                torch.zeros(1, device="cuda")  # random generators leave a capture that ends well
            raise
