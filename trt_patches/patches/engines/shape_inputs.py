"""Keeps the sizes that are inputs of an engine in memory until TensorRT has read them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from trt_patches import upstream
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.compiled import shape_inputs

PATCH = Patch(
    fault="The Python runtime frees each size that it passes to an engine before TensorRT reads "
    "it. With several sizes, one takes another's value: a reshape fails, or the result is wrong.",
    fix="Passes copies that outlast the call.",
    last="2.14",
)

_held: WeakKeyDictionary[Any, list[torch.Tensor]] = WeakKeyDictionary()  # by engine


def _bind(
    inner: Callable[..., Any], engine: Any, inputs: Sequence[torch.Tensor], *args: Any
) -> None:
    inner(engine, inputs, *args)
    if places := shape_inputs(engine):
        sizes = _held[engine] = [inputs[i].to("cpu", torch.int64, copy=True) for i, _ in places]
        for (_, name), size in zip(places, sizes, strict=True):
            engine.context.set_tensor_address(name, size.data_ptr())


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("bind_inputs"), _bind)


def cases() -> list[Case]:
    return [
        Case(
            "three sizes as an engine's inputs",
            lambda x: (x * 2).reshape(x.shape[::-1]).sum(0),
            [(torch.randn(shape),) for shape in ((2, 3, 4), (7, 5, 2))],
            (dict.fromkeys(range(3), torch.export.Dim.DYNAMIC(max=8)),),
            {"torch_executed_ops": {"torch.ops.aten.sym_size.int"}},
            may_fall_back=True,
            needs_gpu=True,
        )
    ]
