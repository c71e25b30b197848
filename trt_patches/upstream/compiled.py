"""Reading a compiled module."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from .features import does
from .names import has, hook
from .versions import is_rtx


def is_engine(path: str) -> bool:
    """Whether a submodule is an engine, judged by its name."""
    return path.rpartition(".")[2].startswith("_run_on_acc")


def holds_engine(module: Any) -> bool:
    """Whether a module of any name is an engine, as `require_full_compilation` can return."""
    return "serialized_engine" in vars(module)


def engines_in_script(module: Any) -> int:
    graph = getattr(module, "inlined_graph", None) if hasattr(module, "forward") else None
    return len(graph.findAllNodes("tensorrt::execute_engine")) if graph else 0


def runs_engine(node: Node) -> bool:
    """Whether a node of a saved program runs an engine."""
    return str(node.target).startswith("tensorrt.execute_engine")


def half_type(owner: Any) -> torch.dtype | None:
    """The fp16 or bf16 type that autocast uses, given an engine module or its settings."""
    settings = getattr(owner, "settings", owner)
    if not getattr(settings, "enable_autocast", False):
        return None
    dtype = settings.autocast_low_precision_type
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else dtype.to(torch.dtype)


def uses_cpp_runtime(engine_module: Any) -> bool:
    return isinstance(getattr(engine_module, "engine", None), torch.ScriptObject)


def savable_engine(engine_module: Any) -> Any:
    """What a saved program holds of it, or None. The Python runtime has that only from 2.13."""
    is_savable = uses_cpp_runtime(engine_module) or does("automatic choice of runtime")
    return getattr(engine_module, "engine", None) if is_savable else None


def number_rank(engine_module: Any, place: int) -> int:
    """The rank of the tensor in which the runtime hands a number to that input of the engine."""
    inputs = (getattr(engine_module, "symbolic_shape_expressions", None) or {}).get("inputs", ())
    return int(inputs[place].get("binding_rank", 0)) if place < len(inputs) else 0


def allocates_outputs(engine_module: Any) -> bool:
    """Whether outputs are allocated on TensorRT's request, as for data-dependent sizes."""
    return bool(getattr(engine_module, "requires_output_allocator", False))


def shape_inputs(engine: Any) -> list[tuple[int, str]]:
    """The place and name of each input that is a size, of an engine in the Python runtime."""
    kinds = enumerate(engine.is_shape_inference_io.items())
    return [(place, name) for place, (name, is_size) in kinds if is_size]


def could_not_start(error: BaseException) -> bool:
    """Whether the error is from starting an engine that was built.

    Some runtimes start an engine at once, and others at its first call.
    """
    return bool(re.search(r"to create (TensorRT )?execution context", str(error)))


def start(engine: Any) -> None:
    """The Python runtime would make its execution context at the first call."""
    if hasattr(engine, "cuda_engine"):
        engine.context  # noqa: B018


def why_it_cannot_run(settings: Any) -> str | None:
    """Why engines that are built with these settings cannot run in this process."""
    if not torch.cuda.is_available():
        return "there is no GPU"
    targets = [tuple(t) for t in getattr(settings, "target_compute_capabilities", None) or ()]
    own = torch.cuda.get_device_capability(device_of(settings))
    if settings.enable_cross_compile_for_windows or (targets and own not in targets):
        return "the engines are built for another machine"
    if settings.strip_engine_weights:
        return "the engines have no weights yet"
    if getattr(settings, "release_weights_after_build", None):
        return "PyTorch's weights are released"
    if has("loads_engines_later") and hook("loads_engines_later")():
        return "the engines stay on disk"
    return None


def device_of(settings: Any) -> torch.device:
    device: torch.device = hook("torch_device")(settings.device)
    return device


def gpu_of(engine: Any) -> int:
    """The GPU of an engine module, or of an engine in the Python runtime."""
    found = getattr(engine, "target_device_id", None)
    return int(engine.settings.device.gpu_id if found is None else found)


def weakly_typed_in(settings: Any) -> list[torch.dtype]:
    """The types in which TensorRT may compute whatever the graph says, through 2.12."""
    is_weak = not getattr(settings, "use_explicit_typing", True) and not is_rtx()
    return (
        [t.to(torch.dtype, use_default=True) for t in settings.enabled_precisions]
        if is_weak
        else []
    )


@contextlib.contextmanager
def any_profile(engine_module: Any) -> Iterator[None]:
    """From 2.15 an engine may have several profiles, and uses the first unless it is told."""
    if getattr(getattr(engine_module, "engine", None), "num_optimization_profiles", 1) == 1:
        yield
        return
    state = engine_module.get_optimization_profile_state()
    engine_module.set_optimization_profile("auto")
    try:
        yield
    finally:
        engine_module.restore_optimization_profile_state(state)
