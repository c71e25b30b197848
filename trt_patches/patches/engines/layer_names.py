"""Numbers the layers that a converter gives one name, as those that loop over axes do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import tensorrt as trt
import torch

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, batch_and_length, grids
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import observe
from trt_patches.upstream import interpreter

PATCH = Patch(
    fault="Where a converter gives two layers one name, TensorRT logs an error, and refit confuses "
    "their constants.",
    fix="Adds a number to each repeated name.",
    symptoms=("as the new name is already in use",),
)

_used: WeakKeyDictionary[Any, Counter[tuple[str, str]]] = WeakKeyDictionary()  # by interpreter


def _unique(kind: str, name: str) -> str:
    if not interpreter.is_converting():
        return name
    used = _used.setdefault(interpreter.current(), Counter())
    used[kind, name] += 1
    compilation.note(__name__, used[kind, name] > 1)
    return name if used[kind, name] == 1 else f"{name}~{used[kind, name]}"


def _constant(inner: Callable[..., Any], ctx: Any, value: Any, name: str, *a: Any, **k: Any) -> Any:
    """Its weights are recorded for refit under this name, before the layer gets it."""
    return inner(ctx, value, _unique("weights", name), *a, **k)


def install(edits: Edits) -> None:
    stock = trt.ILayer.name

    def rename(layer: trt.ILayer, name: str) -> None:
        if name != layer.name:
            stock.fset(layer, _unique("layer", name))

    observe(edits)
    edits.intercept(upstream.hook("new_constant"), _constant)
    edits.set(trt.ILayer, "name", property(stock.fget, rename))


def _logs_nothing(case: Case, compile: Compile) -> str | None:
    with Edits() as edits, interpreter.logged_errors() as errors:
        observe(edits)
        compile(case)
    return f"TensorRT says: {errors[0]}" if errors else None


def cases() -> list[Case]:
    return [
        Case(
            "roll along two dynamic axes",
            lambda x: torch.roll(x, (1, 2), (0, 1)),
            grids(),
            batch_and_length(),
            inspect=_logs_nothing,
        )
    ]
