"""From 2.13, TensorRT-RTX's compiled kernels can be taken from one engine and given to another."""

from __future__ import annotations

import importlib
import io
from types import SimpleNamespace
from typing import Any

from .names import has, hook
from .specialization import STRATEGY
from .versions import is_rtx


def kernels_of(engine_module: Any) -> tuple[str | None, bytes]:
    """Its strategy for specializing kernels, and all the kernels in its cache."""
    settings, file = getattr(engine_module, "runtime_settings", None), io.BytesIO()
    if settings is None or not is_rtx():
        return None, b""
    if hasattr(settings.runtime_cache, "save_to_stream"):
        settings.runtime_cache.save_to_stream(file)
    return getattr(settings, STRATEGY), file.getvalue()


def settings_with(strategy: str | None, kernels: bytes) -> Any:
    """Runtime settings with a cache of their own that starts with those kernels, or None."""
    if strategy is None or not (is_rtx() and has("runtime_settings")):
        return None
    cache = hook("runtime_cache")()
    cache.load_from_stream(io.BytesIO(kernels))
    return hook("runtime_settings")(**{STRATEGY: strategy}, runtime_cache=cache)


def send_settings(engine: Any, settings: Any) -> None:
    """To an engine of either runtime. Before 2.15 only an engine module has a method for it."""
    if has("send_settings"):
        hook("send_settings")(engine, settings)
    else:
        module = importlib.import_module("torch_tensorrt.dynamo.runtime").TorchTensorRTModule
        module._send_to_engine(SimpleNamespace(engine=engine, get_engine=lambda: engine), settings)
