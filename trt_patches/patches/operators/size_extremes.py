"""torch.sym_max and torch.sym_min, which `max` and `min` of sizes become"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from trt_patches.conversion.register import Call, register
from trt_patches.fx.nodes import is_size_arithmetic
from trt_patches.network import Size, maximum, minimum
from trt_patches.patching.case import Case, Compile, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="The maximum or minimum of two sizes is computed in PyTorch, which splits the engine.",
    fix="Computes it in the engine.",
)


def _pick(how: Callable[[Size, Size], Size], call: Call, left: Size, right: Size) -> Size:
    return how(left, right)


def install(edits: Edits) -> None:
    for target, how in ((torch.sym_max, maximum), (torch.sym_min, minimum)):
        register(
            edits,
            target,
            functools.partial(_pick, how),
            takes=is_size_arithmetic,
            stock=lambda node: True,
        )


def _one_engine(case: Case, compile: Compile) -> str | None:
    parts = [name for name, _ in compile(case).named_children() if name.startswith("_run_on")]
    return None if len(parts) == 1 else f"the model is split into {len(parts)} parts"


def cases() -> list[Case]:
    return [
        Case(
            "the greater of two sizes",
            lambda x: torch.arange(torch.sym_max(*x.shape[:2]), device=x.device) * x.sum(),
            grids(),
            batch_and_length(),
            inspect=_one_engine,
        )
    ]
