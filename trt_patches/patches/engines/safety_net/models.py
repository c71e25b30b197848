"""What `check` compiles for this patch."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from trt_patches.errors import ConversionError, PatchWarning, strict
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import override_converter


def _broken(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
    raise AssertionError("this converter is broken")


def _survives(case: Case, compile: Compile) -> str | None:
    with Edits() as edits, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        target = torch.ops.aten.lgamma.default
        override_converter(edits, target, _broken, lambda *_: True, lambda node: False)
        try:
            compiled = compile(case)
        except ConversionError:
            if strict():
                return None
            raise
    [x] = case.samples[0]
    torch.testing.assert_close(compiled(x), case.model(x))
    return None if any(w.category is PatchWarning for w in caught) else "nothing was said"


def cases() -> list[Case]:
    return [
        Case(
            "a converter that raises",
            lambda x: (x.abs() + 1).lgamma() * 2,
            rows()[:1],
            options={"pass_through_build_failures": False},
            inspect=_survives,
        )
    ]
