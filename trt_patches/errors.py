"""How the library reports trouble."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from types import FrameType

LOG = logging.getLogger("trt_patches")
_OFF = ("", "0", "false", "no", "off")
_NOT_THE_CALLER = ("trt_patches", "torch_tensorrt", "torch", "wrapt", "contextlib", "importlib")


class PatchWarning(UserWarning):
    """A patch is not applied, an option was translated or ignored, or nodes fell back."""


class PatchError(RuntimeError):
    """A write would be lost, or under TRT_PATCHES_STRICT=1 what would have been a warning."""


class ConversionError(RuntimeError):
    """TensorRT could not convert a node or build an engine."""


class VerificationError(AssertionError):
    """A compiled model departs from eager PyTorch."""


def strict() -> bool:
    return os.environ.get("TRT_PATCHES_STRICT", "").strip().lower() not in _OFF


def warn(message: str) -> None:
    """Warns at the user's line, however many library frames lie in between."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_back and package_of(frame) in _NOT_THE_CALLER:
        frame = frame.f_back
    assert frame is not None
    warnings.warn_explicit(
        f"trt_patches: {message}",
        PatchWarning,
        frame.f_code.co_filename,
        frame.f_lineno,
        frame.f_globals.get("__name__", "<unknown>"),
        frame.f_globals.setdefault("__warningregistry__", {}),
    )


def complain(message: str, error: type[Exception] = PatchError) -> None:
    """Warns, or in strict mode raises."""
    if strict():
        raise error(f"trt_patches: {message}")
    warn(message)


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Detects PyTorch's exception type or TensorRT's message, anywhere in the chain of causes."""
    if error is None:
        return False
    said = f"{type(error).__name__}{error}".lower().replace(" ", "")
    return (
        isinstance(error, MemoryError) or "outofmemory" in said or is_out_of_memory(error.__cause__)
    )
