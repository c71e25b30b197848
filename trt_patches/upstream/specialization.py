"""The two kinds of kernels that TensorRT-RTX runs for an engine with dynamic sizes.

General kernels serve the first calls, while those for the sizes of a call are compiled in the
background. Either kind can be wrong where the other is right.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

from .compiled import holds_engine
from .pytorch import replace_call
from .versions import is_rtx

FIRST, SPECIALIZED = "the first calls' kernels", "specialized kernels"
STRATEGY = "dynamic_shapes_kernel_specialization_strategy"


def kinds_of(engine_modules: Iterable[Any]) -> tuple[str, ...]:
    """The kinds of kernels that dynamic engines run.

    There is one kind, with no name, unless the engines change their kernels.
    """
    return (FIRST, SPECIALIZED) if any(map(_changes_kernels, engine_modules)) else ("",)


@contextlib.contextmanager
def kernels(engine_modules: Iterable[Any], kind: str) -> Iterator[None]:
    """A context in which every call runs that kind of kernel."""
    with contextlib.ExitStack() as stack:
        for module in filter(_changes_kernels, engine_modules if kind else ()):
            if settings := getattr(module, "runtime_settings", None):  # from 2.13
                stack.callback(setattr, module, "runtime_settings", settings)
                strategy = "none" if kind == FIRST else "eager"
                module.runtime_settings = settings.merge(**{STRATEGY: strategy})
            elif kind == SPECIALIZED and holds_engine(module):  # a first call gets general ones
                stack.callback(replace_call, module, None)
                # A module in that place would be registered as a child, and never be called.
                replace_call(module, _specializing_twin(module).forward)
        yield


def _changes_kernels(module: Any) -> bool:
    if not is_rtx() or getattr(module, "engine", None) is None:
        return False
    settings = getattr(module, "runtime_settings", None) or module.settings
    return bool(getattr(settings, STRATEGY, "lazy") == "lazy")


def _specializing_twin(module: Any) -> Any:
    """The same engine in the Python runtime, whose execution context can be replaced."""
    inputs = getattr(module, "input_names", None) or module.input_binding_names
    outputs = getattr(module, "output_names", None) or module.output_binding_names
    twin = importlib.import_module("torch_tensorrt.dynamo.runtime").PythonTorchTensorRTModule(
        module.serialized_engine,
        inputs,
        outputs,
        settings=module.settings,
        requires_output_allocator=module.requires_output_allocator,
    )
    if module.settings.lazy_engine_init:
        twin.setup_engine()
    strategies = importlib.import_module("tensorrt").DynamicShapesKernelSpecializationStrategy
    config = twin.engine.create_runtime_config()
    setattr(config, STRATEGY, strategies.EAGER)
    twin.context = None  # its memory goes first
    twin.context = twin.engine.create_execution_context(config)
    twin.runtime_config = config  # the context does not keep it alive
    return twin
