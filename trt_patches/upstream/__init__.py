"""Torch-TensorRT's private names and release differences. No other package knows them."""

from .names import has, hook, signature
from .versions import at_least, builds_for_this_gpu, is_rtx, release, release_of, tensorrt_at_least

__all__ = [
    "at_least",
    "builds_for_this_gpu",
    "has",
    "hook",
    "is_rtx",
    "release",
    "release_of",
    "signature",
    "tensorrt_at_least",
]
