"""Building real engines on a machine that has no GPU. TensorRT-RTX's builder needs none."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from trt_patches.patching.edits import Edits

from .names import hook, signature

_CAPABILITY = (8, 9)


def answer_device_queries(edits: Edits) -> None:
    """Torch-TensorRT asks PyTorch about the GPU when it is imported and when it compiles."""
    edits.set(torch.cuda, "get_device_capability", lambda device=None: _CAPABILITY)
    edits.set(torch.cuda, "current_device", lambda: 0)
    edits.set(torch.cuda, "mem_get_info", lambda device=None: (2**34, 2**34))
    importlib.import_module("torch_tensorrt")
    edits.intercept(hook("torch_device"), lambda inner, device: torch.device("cpu"))


def options() -> dict[str, Any]:
    """From 2.15 the builder is told its target, or else asks the driver."""
    name = "target_compute_capabilities"
    return {name: [_CAPABILITY]} if name in signature("dynamo.compile").parameters else {}


def instead_of_running(edits: Edits, use: Callable[[Any, bytes], torch.nn.Module]) -> None:
    """Builds each engine but does not load it: `use(interpreter, engine)` stands in for it.

    The interpreter owns the network and the memory of its weights.
    """

    def convert(inner: Any, module: Any, inputs: Any, settings: Any, **ignored: Any) -> Any:
        dtypes = hook("output_dtypes")(module, truncate_double=settings.truncate_double)
        interpreter = hook("interpreter")(
            module, inputs, output_dtypes=dtypes, compilation_settings=settings
        )
        stand_in = use(interpreter, interpreter.run())
        stand_in.set_output_tensors_as_unowned = lambda enabled: None  # type: ignore[assignment]
        return stand_in

    edits.intercept(hook("interpreter").run, _build)
    edits.intercept(hook("convert_module"), convert)


def _build(inner: Any, interpreter: Any) -> bytes:
    interpreter._construct_trt_network_def()
    config = interpreter._populate_trt_builder_config()
    engine = interpreter.builder.build_serialized_network(interpreter.ctx.net, config)
    if engine is None:
        raise RuntimeError("TensorRT could not build the engine")
    return bytes(engine)
