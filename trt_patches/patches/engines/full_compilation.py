"""Makes `require_full_compilation` give a graph module, as every other compile does."""

from __future__ import annotations

from trt_patches import upstream
from trt_patches.patching.edits import Edits


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("may_skip_partitioning"), lambda inner, gm: False)
