"""Limits a patch that is only for speed to the stack on which it was timed.

Each function serves as such a patch's `not_needed`.
"""

from __future__ import annotations

from trt_patches import upstream


def unless_rtx_on_hopper() -> str | None:
    is_timed = upstream.is_rtx_on_hopper()
    return None if is_timed else "it is known to be faster only with TensorRT-RTX on Hopper"


def unless_rtx_1_6_on_hopper() -> str | None:
    is_timed = upstream.is_rtx_on_hopper() and upstream.does("float32 in a bfloat16 epilogue")
    return None if is_timed else "it is known to be faster only with TensorRT-RTX 1.6 on Hopper"
