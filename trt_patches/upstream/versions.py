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


def at_least(version: str) -> bool:
    """A version that cannot be read counts as new."""
    try:
        return Version(release()) >= Version(version)
    except InvalidVersion:
        return True
