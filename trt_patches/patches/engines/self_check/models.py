"""What `check` compiles for this patch."""

from __future__ import annotations

import warnings

import torch

from trt_patches import upstream
from trt_patches.errors import PatchWarning, VerificationError, strict
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits


def _is_mended(case: Case, compile: Compile) -> str | None:
    """Temporarily converts sigmoid as tanh, to see whether the self-check corrects the result."""
    aten, converters = torch.ops.aten, upstream.hook("converters")
    with Edits() as edits, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        edits.callback(converters.update, {aten.sigmoid.default: converters[aten.sigmoid.default]})
        converters[aten.sigmoid.default] = converters[aten.tanh.default]
        try:
            compiled = compile(case)
        except VerificationError:
            if strict():
                return None
            raise
    [x] = case.samples[0]
    if not x.is_cuda:  # nothing is checked
        return None
    if not torch.allclose(compiled(x), case.model(x), atol=1e-4):
        return "the wrong engine was returned"
    return None if any(w.category is PatchWarning for w in caught) else "nothing was said"


def cases() -> list[Case]:
    return [
        Case(
            "a converter that is wrong",
            lambda x: (x.abs() + 1).sigmoid() * 2,
            rows()[:1],
            options={"pass_through_build_failures": False},
            needs_gpu=True,
            inspect=_is_mended,
        )
    ]
