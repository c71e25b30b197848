"""Replays the whole call of a compiled module as one CUDA graph, once its sizes have been seen."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.errors import LOG, one_line
from trt_patches.fx.marks import LOADED
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.hooks import SharedHook
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around
from trt_patches.pipeline.outline import engine_calls
from trt_patches.upstream import cudagraphs, pytorch
from trt_patches.upstream.contexts import Context
from trt_patches.upstream.copying import after_each_deep_copy
from trt_patches.upstream.turns import turn_at

from . import capture, driver
from .obstacles import obstacle
from .replayer import Replayer, last_callers

PATCH = Patch(
    fault="Each call pays for Python and for launching every kernel, which can take longer than "
    "the kernels do. `enable_cudagraphs` loses writes to inputs, and on TensorRT-RTX it refuses a "
    "module with a part in PyTorch.",
    fix="By default, captures the whole call once its sizes repeat, with its writes and its parts "
    "in PyTorch, and replays it from then on.",
    symptoms=("not monolithically capturable",),
)

Inner = Callable[..., Any]


class _GiveAReplayer(SharedHook):
    """A deep copy has its own buffers, so it gets its own graphs."""

    def __call__(self, module: GraphModule) -> None:
        pytorch.replace_call(module, Replayer(module))
        after_each_deep_copy(module, self)


def _assemble(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    return _replayed(inner(*args, **kwargs))


def _replayed(module: Any) -> Any:
    if isinstance(module, GraphModule) and engine_calls(module) and torch.cuda.is_available():
        _GiveAReplayer()(module)
    return module


def _load(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    module = inner(*args, **kwargs)
    return _replayed(module) if LOADED in module.meta else module


def _run_engine(inner: Inner, engine: Any, *args: Any, **kwargs: Any) -> Any:
    """This call may give the engine's own execution context other sizes."""
    if not torch.compiler.is_dynamo_compiling():
        last_callers.pop(turn_at(engine), None)
    return inner(engine, *args, **kwargs)


def _call_engine(inner: Inner, engine: Any, *inputs: Any) -> Any:
    contexts = getattr(capture.running, "contexts", None)
    if contexts is None:
        return _run_engine(inner, engine, *inputs)
    if torch.cuda.is_current_stream_capturing():
        return contexts[engine].launch(inputs)
    try:
        contexts[engine] = contexts.get(engine) or Context(engine)
        return contexts[engine].launch(inputs)
    except RuntimeError as error:  # nothing was launched, and the engine's own context may serve
        LOG.info("an engine cannot have another execution context: %s", one_line(error))
        contexts[engine] = None
        return inner(engine, *inputs)


def _enter(inner: Inner, compiled_module: Any) -> Any:
    if not isinstance(compiled_module, GraphModule):
        return inner(compiled_module)
    if reason := obstacle(compiled_module, is_asked_for=True):
        LOG.info("the module is not captured whole, since %s", reason)
        return inner(compiled_module)
    cudagraphs.capture_whole_modules()
    if pytorch.replaced_call(compiled_module) is None:  # as in a shallow copy
        pytorch.replace_call(compiled_module, Replayer(compiled_module))
    return compiled_module


def install(edits: Edits) -> None:
    upstream.hook("cuda_graph_state")
    around(edits, "compile_module", _assemble)
    around(edits, "program_module", _load)
    around(edits, "call_engine", _call_engine)
    around(edits, "run_engine", _run_engine)
    around(edits, "cuda_graph_module", _enter)
    edits.set(Replayer, "is_active", True)
    for owner, name in pytorch.device_synchronizers():
        edits.set(owner, name, functools.partial(driver.GATE.synchronize, getattr(owner, name)))


def _step(cache: torch.Tensor, position: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    cache[position] = key * 2
    return cache.sum(0)


def _is_one_graph(case: Case, compile: Compile) -> str | None:
    compiled, [cache, *rest] = compile(case), case.samples[0]
    if not cache.is_cuda:
        return None
    for _ in range(5):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = compiled(cache, *rest)
    if not (cache.any() and torch.allclose(result, cache.sum(0))):
        return "the write is lost"
    runs_python = any("index_put" in event.name for event in profile.events())
    return "a repeated call still launches its kernels one by one" if runs_python else None


def cases() -> list[Case]:
    sample = torch.zeros(8, 4), torch.tensor([3]), torch.ones(1, 4)
    return [Case("a step as one graph", _step, [sample], needs_gpu=True, inspect=_is_one_graph)]
