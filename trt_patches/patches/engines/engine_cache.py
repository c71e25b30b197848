"""Keeps the engine cache from handing back an engine that was built for something else."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule
from torch.fx.node import map_arg

from trt_patches import state, upstream, version
from trt_patches.fx.nodes import tensors_of
from trt_patches.patching.edits import Edits


def _key(inner: Callable[..., str], gm: GraphModule, *args: Any, **kwargs: Any) -> str:
    numbers = {node: f"%{number}" for number, node in enumerate(gm.graph.nodes)}
    parts: list[Any] = [inner(gm, *args, **kwargs), version.__version__, state.active()]
    for node in gm.graph.nodes:
        wiring = map_arg((node.args, node.kwargs), numbers.__getitem__)
        # The names of symbols differ between traces; the stock key has their ranges.
        types = [
            (t.dtype, [n if isinstance(n, int) else -1 for n in t.shape]) for t in tensors_of(node)
        ]
        parts.append((wiring, types))
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def install(edits: Edits) -> None:
    edits.intercept(upstream.hook("cache_key"), _key)
