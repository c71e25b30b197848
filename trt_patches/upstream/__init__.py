"""The private names of Torch-TensorRT and PyTorch, and release differences.

No other package knows them.
"""

from .features import does
from .names import has, hook, signature
from .versions import (
    always_takes_tf32,
    at_least,
    binds_uint8,
    builds_for_this_gpu,
    guessed_maximum,
    ignores_casts_around_products,
    is_prerelease,
    is_rtx,
    is_rtx_on_hopper,
    refits_static_scans,
    release,
    release_of,
    runs_in_cpp,
    tensorrt_at_least,
    tensorrt_version,
)

__all__ = [
    "always_takes_tf32",
    "at_least",
    "binds_uint8",
    "builds_for_this_gpu",
    "does",
    "guessed_maximum",
    "has",
    "hook",
    "ignores_casts_around_products",
    "is_prerelease",
    "is_rtx",
    "is_rtx_on_hopper",
    "refits_static_scans",
    "release",
    "release_of",
    "runs_in_cpp",
    "signature",
    "tensorrt_at_least",
    "tensorrt_version",
]
