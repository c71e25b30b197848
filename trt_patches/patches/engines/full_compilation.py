"""Makes `require_full_compilation` give a graph module, as every other compile does."""

from __future__ import annotations

from torch.fx import GraphModule

from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.partitioning import always_partition

PATCH = Patch(
    fault="`require_full_compilation` returns a bare engine module, which flattens nested "
    "outputs and cannot be saved.",
    fix="Returns the usual graph module around the engine.",
    first="2.15",
)


def install(edits: Edits) -> None:
    always_partition(edits)


def _is_a_graph(case: Case, compile: Compile) -> str | None:
    return None if isinstance(compile(case), GraphModule) else "the result is a bare engine"


def cases() -> list[Case]:
    return [
        Case(
            "nested outputs of one engine",
            lambda x: {"y": [x * 2]},
            rows()[:1],
            options={"require_full_compilation": True},
            inspect=_is_a_graph,
        )
    ]
