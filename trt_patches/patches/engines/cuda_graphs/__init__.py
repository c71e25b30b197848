"""Under `enable_cudagraphs`, one CUDA graph for the whole call of a module that writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.errors import LOG
from trt_patches.fx.marks import WRITES
from trt_patches.fx.nodes import is_dynamic, tensors_of, value_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around
from trt_patches.upstream import cudagraphs
from trt_patches.upstream.compiled import is_engine
from trt_patches.upstream.pytorch import replace_call, replaced_call

from .replayer import Replayer

PATCH = Patch(
    fault="A module that writes to a cache cannot be one CUDA graph: a capture would write to "
    "copies, and a graph for each engine copies the cache in at every step.",
    fix="Captures the whole call, writes included, on the caller's own tensors.",
)

Inner = Callable[..., Any]


def _obstacle(module: GraphModule) -> str | None:
    for node in module.graph.find_nodes(op="call_module"):
        if is_engine(str(node.target)):
            if any(isinstance(value, torch.SymInt) for value in value_of(node.args)):
                return f"{node.target} takes a size from Python"
            dynamic = any(is_dynamic(tensor.shape) for tensor in tensors_of(node.args))
            if not cudagraphs.may_capture(module.get_submodule(str(node.target)), dynamic):
                return f"the kernels or the memory of {node.target} can change between calls"
    return None if all(t.is_cuda for t in module.buffers()) else "a buffer is on the CPU"


def _enter(inner: Inner, compiled_module: Any) -> Any:
    if WRITES not in getattr(compiled_module, "meta", ()):
        return inner(compiled_module)
    if obstacle := _obstacle(compiled_module):
        LOG.info("each engine gets a CUDA graph of its own, since %s", obstacle)
        return inner(compiled_module)
    cudagraphs.capture_whole_modules()
    replace_call(compiled_module, Replayer(compiled_module, compiled_module.meta[WRITES]))
    return compiled_module


def _leave(inner: Inner, manager: Any, *args: Any) -> Any:
    result = inner(manager, *args)
    module = manager.old_module or manager.compiled_module  # the first, of a mutable module
    if isinstance(module, GraphModule) and isinstance(replaced_call(module), Replayer):
        replace_call(module, None)
    return result


def install(edits: Edits) -> None:
    around(edits, "cuda_graph_module", _enter)
    edits.intercept(upstream.hook("leave_cuda_graphs"), _leave)


def _step(cache: torch.Tensor, position: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    cache[position] = key * 2
    return cache.sum(0)


def _is_one_graph(case: Case, compile: Compile) -> str | None:
    compiled, [cache, *rest] = compile(case), case.samples[0]
    if not cache.is_cuda:
        return None
    calls: list[None] = []
    for engine in compiled.children():
        engine.register_forward_hook(lambda *_: calls.append(None))
    import torch_tensorrt

    with torch_tensorrt.runtime.enable_cudagraphs(compiled) as captured:
        for _ in range(5):  # the first may make the context, then a warm-up and the capture
            calls.clear()
            result = captured(cache, *rest)
    if not (cache.any() and torch.allclose(result, cache.sum(0))):
        return "the write is lost"
    return "a repeated call still runs Python for each engine" if calls else None


def cases() -> list[Case]:
    sample = torch.zeros(8, 4), torch.tensor([3]), torch.ones(1, 4)
    return [Case("a step as one graph", _step, [sample], needs_gpu=True, inspect=_is_one_graph)]
