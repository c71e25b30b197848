"""Importing this package makes Torch-TensorRT give PyTorch's answer.

It imports neither torch nor TensorRT: the patches go in once `torch_tensorrt` is imported.
The names in `__all__` are the whole public API.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import ConversionError, PatchError, PatchWarning, VerificationError
from .state import PatchStatus, apply, disabled, revert, status
from .version import __version__

if TYPE_CHECKING:
    from .diagnose import Location, Report, locate, verify

__all__ = [
    "ConversionError",
    "Location",
    "PatchError",
    "PatchStatus",
    "PatchWarning",
    "Report",
    "VerificationError",
    "__version__",
    "apply",
    "disabled",
    "locate",
    "revert",
    "status",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in __all__:  # the rest of the API needs torch
        return getattr(importlib.import_module(".diagnose", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


apply()
