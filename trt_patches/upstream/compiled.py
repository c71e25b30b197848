"""Reading a compiled module."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node


def is_engine(path: str) -> bool:
    """Of a submodule, by its name."""
    return path.rpartition(".")[2].startswith("_run_on_acc")


def holds_engine(module: Any) -> bool:
    """Of a module under any name, as `require_full_compilation` returns one."""
    return "serialized_engine" in vars(module)


def engines_in_script(module: Any) -> int:
    graph = getattr(module, "inlined_graph", None) if hasattr(module, "forward") else None
    return len(graph.findAllNodes("tensorrt::execute_engine")) if graph else 0


def runs_engine(node: Node) -> bool:
    """Of a node in a saved program."""
    return str(node.target).startswith("tensorrt.execute_engine")


def half_type(owner: Any) -> torch.dtype | None:
    """The type that autocast uses, of an engine module or of settings."""
    settings = getattr(owner, "settings", owner)
    if not getattr(settings, "enable_autocast", False):
        return None
    dtype = settings.autocast_low_precision_type
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else dtype.to(torch.dtype)


def uses_cpp_runtime(engine_module: Any) -> bool:
    return isinstance(getattr(engine_module, "engine", None), torch.ScriptObject)


def allocates_outputs(engine_module: Any) -> bool:
    """As TensorRT asks for them, which it does where their sizes depend on the data."""
    return bool(getattr(engine_module, "requires_output_allocator", False))


def shape_inputs(engine: Any) -> list[tuple[int, str]]:
    """The place and name of each input that is a size, of an engine in the Python runtime."""
    kinds = enumerate(engine.is_shape_inference_io.items())
    return [(place, name) for place, (name, is_size) in kinds if is_size]
