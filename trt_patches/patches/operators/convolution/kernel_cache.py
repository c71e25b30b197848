"""Which kernels a dynamic engine with grouped convolutions may use.

TensorRT-RTX looks up their specialized kernels by the number of groups alone. `groups.py` makes
that number distinct within one engine, but another engine can use the same number, so each engine
gets a cache of its own. With wide groups in float32, as in ResNeXt, specialized kernels have been
wrong in some runs for a cause that is not known, so only the general ones are used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.fx.families import CONVOLUTIONS
from trt_patches.fx.nodes import arguments, is_dynamic, packet_of, value_of
from trt_patches.upstream.specialization import keep_general_kernels

Inner = Callable[..., Any]
_own: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by engine module


def convert(inner: Inner, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    weights = [
        value_of(node.args[1])
        for node in module.graph.nodes
        if packet_of(node) in CONVOLUTIONS or "conv_asym_pad" in str(node.target)
        if arguments(node)["groups"] != 1 and is_dynamic(value_of(node.args[0]).shape)
    ]
    engine = inner(module, *args, **kwargs)
    if weights and hasattr(engine, "runtime_settings"):
        _own[engine] = upstream.hook("runtime_cache")()
        engine.runtime_settings = engine.runtime_settings
        if any(weight.dtype == torch.float32 and weight.shape[1] > 1 for weight in weights):
            keep_general_kernels(engine)
    return engine


def choose_cache(inner: Inner, engine: Any, settings: Any) -> Any:
    if engine in _own and settings.runtime_cache is not None:
        settings = settings.merge(runtime_cache=_own[engine])
    return inner(engine, settings)
