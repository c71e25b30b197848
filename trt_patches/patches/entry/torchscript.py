"""TorchScript modules: converted for the dynamo frontend, or else a warning."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from trt_patches import upstream
from trt_patches.errors import warn
from trt_patches.patching.edits import Edits
from trt_patches.upstream.calls import by_name, is_torchscript, uses_old_frontend


@functools.cache
def _warn_once() -> None:
    warn(
        "this compile goes to the TorchScript or FX frontend, which gets none of the patches. "
        'Pass ir="dynamo", or compile the original nn.Module'
    )


def _compile(point: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = by_name(point, args, kwargs)
    if uses_old_frontend(call):
        _warn_once()
    elif call.get("ir") == "dynamo" and is_torchscript(call["module"]):
        program = _exported(call)
        call["module"] = program if point == "compile" else program.module()
    return inner(**call)


def _exported(call: dict[str, Any]) -> torch.export.ExportedProgram:
    from torch._export.converter import TS2EPConverter  # slow to import

    inputs = call.get("arg_inputs") if call.get("inputs") is None else call["inputs"]
    if inputs is None:
        raise ValueError("converting a TorchScript module needs inputs or arg_inputs")
    device = upstream.hook("torch_device")(call.get("device"))

    def example(spec: Any) -> Any:
        if isinstance(getattr(spec, "shape", None), dict):
            raise ValueError(
                "a TorchScript module can be converted only for static shapes: for dynamic ones, "
                "compile the original nn.Module"
            )
        if isinstance(spec, torch.Tensor):
            return spec.clone()  # the conversion runs the module
        return spec.example_tensor().to(device) if hasattr(spec, "example_tensor") else spec

    args = tuple(inputs) if isinstance(inputs, (list, tuple)) else (inputs,)
    args, kwargs = tree_map(example, (args, call.get("kwarg_inputs") or None))
    try:
        return TS2EPConverter(call["module"], args, kwargs).convert()
    except Exception as error:
        raise ValueError(
            f"PyTorch cannot convert this TorchScript module ({error}): compile the original "
            "nn.Module"
        ) from error


def install(edits: Edits) -> None:
    upstream.hook("torch_device")
    for point in ("compile", "convert_method"):
        edits.intercept(upstream.hook(point), functools.partial(_compile, point))
