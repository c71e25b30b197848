"""Sends traced and scripted modules through the dynamo frontend."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.errors import PatchError, PatchWarning, complain, one_line, warn
from trt_patches.fx.nodes import value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter
from trt_patches.upstream.calls import is_torchscript, uses_old_frontend
from trt_patches.upstream.compiled import is_engine, uses_cpp_runtime
from trt_patches.upstream.pytorch import tree_map

PATCH = Patch(
    fault="A TorchScript module goes to a frontend that is not patched and can be silently "
    "wrong, or is refused.",
    fix="Converts it to an exported program, and traces the result again where callers "
    "expect TorchScript.",
    symptoms=("Module was provided in an unsupported format", "Unknown ir was requested"),
    reports=("https://github.com/pytorch/TensorRT/issues/1453",),
)


_INPUTS = ("inputs", "arg_inputs", "input_signature")
_RENAMED = {"capability": "engine_capability"}


@functools.cache
def _warn_once() -> None:
    warn(
        "this compile goes to the TorchScript or FX frontend, which gets none of the patches. "
        "Leave `ir` out, or compile the original nn.Module"
    )


def _compile(point: str, proceed: Proceed, call: Arguments) -> Any:
    ir = call.get("ir", "default")
    if not is_torchscript(call["module"]) or ir not in ("default", "dynamo"):
        if uses_old_frontend(call):
            _warn_once()
        return proceed(call)
    if ir == "dynamo" or not upstream.hook("features").torchscript_frontend:
        return proceed(_for_dynamo(call))
    try:
        if call.get("torch_executed_modules"):
            raise ValueError("only that frontend acts on torch_executed_modules")
        compiled = proceed(_for_dynamo(call))
        return _traced_again(compiled, call) if point == "compile" else compiled
    except (PatchError, PatchWarning, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        complain(
            "this module goes to the TorchScript frontend, which gets none of the patches: "
            f"{one_line(error)}"
        )
    return proceed(call)


def _for_dynamo(call: Mapping[str, Any]) -> dict[str, Any]:
    """The same call, of a module that the dynamo frontend can export."""
    if call.get("method_name", "forward") != "forward":
        raise ValueError("only the forward method of a TorchScript module can be converted")
    compilation.note(__name__)
    options = {_RENAMED.get(name, name): value for name, value in call.items()}
    for name in ("input_signature", "inputs", "allow_shape_tensors"):
        options.pop(name, None)
    if "device" in options:
        options["device"] = _device(call)
    if call.get("ir", "default") == "default":  # that frontend converts a module of any length
        options.setdefault("min_block_size", 1)
    specs = _specs(call)
    examples = _examples(specs, _device(call))
    try:
        convert = upstream.hook("torchscript_converter")
        program = convert(call["module"], examples, call.get("kwarg_inputs") or None).convert()
    except Exception as error:
        raise ValueError(
            f"PyTorch cannot convert this TorchScript module ({error}): compile the original "
            "nn.Module"
        ) from error
    # In that program every size is unbounded. Exporting it again gives it the caller's.
    return options | {"module": program.module(), "ir": "dynamo", "arg_inputs": list(specs)}


def _specs(call: Mapping[str, Any]) -> tuple[Any, ...]:
    given = {name: call[name] for name in _INPUTS if call.get(name) is not None}
    if len(given) != 1:
        raise ValueError(f"a TorchScript module needs just one of {', '.join(_INPUTS)}")
    [specs] = given.values()
    return tuple(specs) if isinstance(specs, (list, tuple)) else (specs,)


def _device(call: Mapping[str, Any]) -> Any:
    device = call.get("device")
    if isinstance(device, Mapping):  # as only the TorchScript frontend takes it
        return upstream.hook("device")(gpu_id=device.get("gpu_id", 0))
    return device


def _examples(specs: tuple[Any, ...], device: Any) -> tuple[Any, ...]:
    """Fresh tensors, since converting and tracing run the module."""
    where = upstream.hook("torch_device")(device)

    def example(spec: Any) -> Any:
        if isinstance(spec, torch.Tensor):
            return spec.to(where, copy=True)
        if not hasattr(spec, "example_tensor"):
            return spec
        return spec.example_tensor("opt_shape" if isinstance(spec.shape, dict) else None).to(where)

    return tuple(tree_map(example, specs))


def _traced_again(compiled: Any, call: Mapping[str, Any]) -> Any:
    """Callers of the TorchScript frontend get a ScriptModule, which they may save."""
    parts = dict(compiled.named_modules())
    if not all(uses_cpp_runtime(part) for name, part in parts.items() if is_engine(name)):
        return compiled  # asked for by an option that only the dynamo frontend has
    graphs = (part.graph for part in parts.values() if isinstance(part, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if node.users):
        branches = node.target is torch.ops.higher_order.cond
        if branches or isinstance(value_of(node), (torch.SymInt, torch.SymFloat, torch.SymBool)):
            raise ValueError(f"a trace would fix the value of {node.name} for good")
    state = [(buffer, buffer.clone()) for buffer in compiled.buffers()]
    examples = _examples(_specs(call), _device(call))
    traced = torch.jit.trace(compiled, examples, check_trace=False, strict=False)
    for buffer, before in state:
        if not torch.equal(buffer, before):
            buffer.copy_(before)
    return traced


def install(edits: Edits) -> None:
    for name in ("torch_device", "device"):
        upstream.hook(name)
    for point in ("compile", "convert_method"):
        enter(edits, [point], functools.partial(_compile, point))


def cases() -> list[Case]:
    return [Case("a traced module", lambda x: x.relu() + 1, rows()[:1], frontend="torchscript")]
