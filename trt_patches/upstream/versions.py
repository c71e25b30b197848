"""Which Torch-TensorRT and which TensorRT are loaded."""

from __future__ import annotations

import importlib
from typing import Any

from packaging.version import InvalidVersion, Version

from .names import hook


def release_of(module: Any) -> str:
    """The major and minor version, such as "2.14"."""
    text = str(getattr(module, "__version__", "unknown"))
    try:
        return "{0.major}.{0.minor}".format(Version(text))
    except InvalidVersion:
        return text


def release() -> str:
    return release_of(importlib.import_module("torch_tensorrt"))


def is_rtx() -> bool:
    return bool(hook("features").tensorrt_rtx)


def tensorrt_at_least(version: str) -> bool:
    return Version(importlib.import_module("tensorrt").__version__) >= Version(version)


def builds_for_this_gpu() -> bool:
    """Through 2.14, a TensorRT-RTX engine holds precompiled kernels only for the GPUs it lists."""
    if not is_rtx() or at_least("2.15"):
        return True
    major, minor = importlib.import_module("torch").cuda.get_device_capability()
    return hasattr(importlib.import_module("tensorrt").ComputeCapability, f"SM{major}{minor}")


def at_least(version: str) -> bool:
    """A version that cannot be read counts as new."""
    try:
        return Version(release()) >= Version(version)
    except InvalidVersion:
        return True
