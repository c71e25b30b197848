"""Lets PyTorch's copy of the weights go once the user has deleted the model."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter
from trt_patches.upstream import entries
from trt_patches.upstream.leftovers import forget_exports_of

PATCH = Patch(
    fault="A strict export, or one that was tried again, keeps the model's weights alive for the "
    "rest of the process. The GPU then holds them twice, there and in the engines.",
    fix="Drops what the exports of a compiled model have left in PyTorch's global state.",
)


def _compile(proceed: Proceed, call: Arguments) -> Any:
    weights = call["exported_program"].state_dict.values()
    forget_exports_of([weight for weight in weights if isinstance(weight, torch.Tensor)])
    return proceed(call)


def install(edits: Edits) -> None:
    enter(edits, entries.DYNAMO, _compile)


def _frees_the_weights(case: Case, compile: Compile) -> str | None:
    [x] = case.samples[0]
    model = torch.nn.Linear(4, 4, device=x.device)
    weight = weakref.ref(model.weight)
    program = torch.export.export(model, (x,), strict=True)
    upstream.hook("dynamo.compile")(program, inputs=[x], **case.options)
    del model, program
    gc.collect()
    return None if weight() is None else "the weights outlive the model"


def cases() -> list[Case]:
    samples = [(torch.randn(2, 4),)]
    return [Case("a deleted model's weights", torch.neg, samples, inspect=_frees_the_weights)]
