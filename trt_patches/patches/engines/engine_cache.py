"""Keeps the engine cache from handing back an engine that was built for something else."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from trt_patches import state, upstream, version
from trt_patches.fx.nodes import tensors_of
from trt_patches.patching import compilation, installed
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch

PATCH = Patch(
    fault="The cache key ignores which converters built the engine, options such as "
    "`use_fp32_acc`, and through 2.14 the arguments of nodes.",
    fix="Adds those to the key, with this library's version and the active patches.",
)

# They change an engine but not its graph. Some releases lack some of them.
_OPTIONS = (
    "use_fp32_acc truncate_double enable_cross_compile_for_windows target_compute_capabilities"
)


def _key(
    inner: Callable[..., str], gm: GraphModule, input_specs: Any, settings: Any, **kwargs: Any
) -> str:
    compilation.note(__name__)
    numbers = {node: f"%{number}" for number, node in enumerate(gm.graph.nodes)}
    parts: list[Any] = [inner(gm, input_specs, settings, **kwargs), version.__version__]
    parts += [installed.active(), *(getattr(settings, name, None) for name in _OPTIONS.split())]
    for node in gm.graph.nodes:
        wiring = map_arg((node.args, node.kwargs), numbers.__getitem__)
        # The names of symbols differ between traces; the upstream key has their ranges.
        types = [
            (t.dtype, [n if isinstance(n, int) else -1 for n in t.shape]) for t in tensors_of(node)
        ]
        parts.append((wiring, types))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("cache_key"), _key)


def _differs_from_stock(case: Case, compile: Compile) -> str | None:
    keys = []

    def record(inner: Any, module: Any, inputs: Any, settings: Any, **rest: Any) -> Any:
        key = upstream.hook("cache_key")
        keys.append(key(module, inputs, settings))
        with state.disabled():
            keys.append(key(module, inputs, settings))
        return inner(module, inputs, settings, **rest)

    with Edits() as edits:
        edits.intercept(upstream.hook("convert_module"), record, outermost=True)
        compile(case)
    return "an engine that stock built would be reused" if keys[0] == keys[1] else None


def cases() -> list[Case]:
    return [Case("the key of a cached engine", torch.relu, rows()[:1], inspect=_differs_from_stock)]
