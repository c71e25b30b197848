"""Importing this package makes Torch-TensorRT give PyTorch's answer.

It imports neither torch nor TensorRT: the patches are applied once `torch_tensorrt` is imported.
The names in `__all__` are the whole public API.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .errors import ConversionError, PatchError, PatchWarning, VerificationError
from .state import PatchStatus, apply, disabled, revert, status
from .version import __version__

if TYPE_CHECKING:
    from .diagnose import Location, Repair, Report, locate, repair, verify
    from .tuning import Tuning, TuningReport, tune

__all__ = [
    "ConversionError",
    "Location",
    "PatchError",
    "PatchStatus",
    "PatchWarning",
    "Repair",
    "Report",
    "Tuning",
    "TuningReport",
    "VerificationError",
    "__version__",
    "apply",
    "disabled",
    "locate",
    "repair",
    "revert",
    "status",
    "tune",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in __all__:  # the rest of the API needs torch
        package = ".tuning" if name.lower().startswith("tun") else ".diagnose"
        return getattr(importlib.import_module(package, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


try:
    apply()
except ValueError as error:
    if sys.argv[:1] != ["-m"] or sys.orig_argv[-len(sys.argv)].removeprefix("-m") != __name__:
        raise
    print(f"python -m {__name__}: error: {error}", file=sys.stderr)  # before its `main` can
    sys.exit(2)
