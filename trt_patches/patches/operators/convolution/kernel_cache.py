"""Gives a dynamic engine with grouped convolutions a kernel cache of its own.

TensorRT-RTX looks up their specialized kernels by the number of groups alone. `groups.py` makes
that number distinct within one engine, but another engine can use the same number, and
would then get this one's kernels from a shared cache.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.fx.nodes import arguments, is_a_convolution, is_dynamic, value_of

from .groups import weight_of

Inner = Callable[..., Any]
_own: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by engine module


def convert(inner: Inner, module: GraphModule, inputs: Any, settings: Any, **rest: Any) -> Any:
    grouped = [
        (weight_of(node).shape, weight_of(node).dtype, node.args[3:])
        for node in filter(is_a_convolution, module.graph.nodes)
        if arguments(node)["groups"] != 1 and is_dynamic(value_of(node.args[0]).shape)
    ]
    # 2.12 takes only a path. Engines with the same convolutions can share that file.
    if grouped and (path := getattr(settings, "runtime_cache_path", None)):
        digest = hashlib.sha256(repr(grouped).encode()).hexdigest()[:16]
        settings = dataclasses.replace(settings, runtime_cache_path=f"{path}.{digest}")
    engine = inner(module, inputs, settings=settings, **rest)
    if grouped and hasattr(engine, "runtime_settings"):
        _own[engine] = upstream.hook("runtime_cache")()
        engine.runtime_settings = engine.runtime_settings
    return engine


def choose_cache(inner: Inner, engine: Any, settings: Any) -> Any:
    if engine in _own and settings.runtime_cache is not None:
        settings = settings.merge(runtime_cache=_own[engine])
    return inner(engine, settings)
