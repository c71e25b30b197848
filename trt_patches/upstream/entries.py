"""The entry points, and the options that each one acts on."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trt_patches.patching.edits import Edits

from .names import hook, signature
from .versions import is_rtx

_CACHE = {"custom_engine_cache", "engine_cache_dir", "engine_cache_size"}
_TRACER = {"strict"}  # handed to the tracer, and on to the compiler as well
ADDED = {"static_shapes"}  # by this library
_CHECKED_BY_HAND = {"enable_cross_compile_for_windows", "debug"}
_CALIBRATION = {
    "autocast_calibration_dataloader",
    "autocast_max_output_threshold",
    "autocast_max_depth_of_reduction",
    "autocast_excluded_node_names",
}
_PARTITIONING = {
    "cpu_memory_budget",
    "enable_resource_partitioning",
    "dynamically_allocate_resources",
    "fallback_data_dependent_ops",
}

# The entry point that does the work for each, and what that one takes but drops.
_FORWARDS = {
    "compile": "dynamo.compile",
    "convert_method": "dynamo.convert",
    "cross_compile": "dynamo.cross_compile",
    "mutable_module": "dynamo.compile",
}
_DROPPED = {
    "dynamo.convert": _PARTITIONING,
    "dynamo.cross_compile": {"use_fp32_acc", "offload_module_to_cpu"},
    "backend_options": _CALIBRATION,
}
MOVED = {
    "runtime_cache_path": "the compiled module's runtime_settings (runtime_cache)",
    "dynamic_shapes_kernel_specialization_strategy": "the compiled module's runtime_settings",
}
DYNAMO = ("dynamo.compile", "dynamo.convert", "dynamo.cross_compile")
FUNCTIONS = (*_FORWARDS, *DYNAMO)


@dataclass(frozen=True)
class Entry:
    name: str
    options: frozenset[str]


def entry(name: str, with_autocast: bool) -> Entry:
    worker = _FORWARDS.get(name, name)
    if name == "backend_options":
        options = _fields() | _CACHE
    else:
        options = _parameters(name) | _parameters(worker) | _TRACER
    if name == "compile":
        options |= ADDED
    if name == "mutable_module":
        options -= {"inputs", "arg_inputs", "kwarg_inputs"}
    autocast = {option for option in _fields() if "autocast" in option}
    if with_autocast:
        options |= autocast
    elif worker != "dynamo.compile":
        options -= autocast
    return Entry(name, frozenset((options | _CHECKED_BY_HAND) - _DROPPED.get(worker, set())))


def supply_missing_import(edits: Edits) -> None:
    """Before 2.14, convert_method_to_trt_engine uses a name that only TorchScript builds import."""
    scope = hook("convert_method").__globals__
    if "torch_tensorrt" not in scope:
        scope["torch_tensorrt"] = sys.modules["torch_tensorrt"]
        edits.callback(scope.pop, "torch_tensorrt")


def keep_source_lines(edits: Edits) -> None:
    """Before 2.15, the torch.compile backend traces its graph again and loses them."""
    backends = hook("backends")
    export = backends.aot_export_joint_simple

    def with_lines(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(graph, torch.fx.GraphModule):
            return export(graph, *args, **kwargs)
        with torch.fx.traceback.preserve_node_meta():
            return export(torch.fx.Interpreter(graph).run, *args, **kwargs)

    edits.set(backends, "aot_export_joint_simple", with_lines)


def all_options() -> set[str]:
    return _fields() | _parameters("dynamo.compile") | ADDED


def plain_options() -> dict[str, type]:
    """Those of the settings that are an int or a bool, perhaps an optional one."""
    kinds = {kind: (kind, kind | None, kind.__name__) for kind in (int, bool)}
    fields = dataclasses.fields(hook("settings"))
    return {f.name: kind for f in fields for kind, spelt in kinds.items() if f.type in spelt}


def has_weak_typing() -> bool:
    """Whether this release has weak typing, as releases through 2.12 do."""
    return "use_explicit_typing" in _fields()


def serves_quantized(point: Entry, options: Mapping[str, Any], asked: set[str]) -> bool:
    """Whether upstream acts on `enabled_precisions` with a quantized type."""
    weak = options.get("use_explicit_typing") is False and not options.get("enable_autocast")
    weak = weak and not is_rtx()  # which is always strongly typed
    return has_weak_typing() and (point.name == "mutable_module" or weak or asked == {"fp4"})


def _fields() -> set[str]:
    return {field.name for field in dataclasses.fields(hook("settings"))}


def _parameters(name: str) -> set[str]:
    parameters = signature(name).parameters.values()
    return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
