"""Builds each contender and checks it against eager."""

from __future__ import annotations

import contextlib
import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_tensorrt

import trt_patches
from trt_patches.patching.case import Function

from .workload import DEVICE, Problem


@contextlib.contextmanager
def prepared(problem: Problem, contender: str, row: dict[str, Any]) -> Iterator[Callable[[], Any]]:
    """Gives the call to time, and enters the figures of its build in `row`."""
    model = problem.model if isinstance(problem.model, torch.nn.Module) else Function(problem.model)
    model, inputs = model.to(DEVICE).eval(), copy.deepcopy(problem.inputs)
    torch._dynamo.reset()
    if contender == "inductor" and problem.cuda_graphs:
        for tensor in (*inputs, *model.buffers()):
            torch._dynamo.mark_static_address(tensor)
    with (
        torch.no_grad(),
        trt_patches.disabled() if contender == "stock" else contextlib.nullcontext(),
        contextlib.ExitStack() as stack,
    ):
        build = _builder(problem, model, contender)
        start = time.perf_counter()
        built = build()
        if contender == "patched":  # the copies around a graph are no part of an operator's time
            stack.enter_context(torch.nn.modules.module.register_module_forward_hook(_do_nothing))
        built(*inputs)  # torch.compile and TensorRT-RTX finish compiling here
        if contender not in ("copy", "eager"):
            row["build_s"] = time.perf_counter() - start
            row["engine_bytes"], row["scratch_bytes"] = _memory(built)
            report = trt_patches.verify(model, built, [problem.inputs], atol=problem.atol)
            row["correct"], row["note"] = report.ok, next(iter(report.problems), None)
        _specialize(built, inputs, problem)
        yield lambda: built(*inputs)


def _do_nothing(*_: Any) -> None:
    """A module that has hooks is not replayed as a CUDA graph."""


def _builder(problem: Problem, model: torch.nn.Module, contender: str) -> Callable[[], Any]:
    if contender == "copy":
        target = torch.empty_like(problem.inputs[0])
        return lambda: lambda x, *rest: target.copy_(x)
    if contender == "eager":
        return lambda: model
    if contender == "inductor":
        mode = "reduce-overhead" if problem.cuda_graphs else None
        return lambda: torch.compile(model, dynamic=bool(problem.dynamic), mode=mode)
    options = {"min_block_size": 1, **problem.options}
    if problem.frontend == "torch.compile":
        options["pass_through_build_failures"] = True
        return lambda: torch.compile(
            model, backend="torch_tensorrt", options=options, dynamic=False
        )
    dynamic = (
        (problem.dynamic,) if problem.dynamic and isinstance(model, Function) else problem.dynamic
    )
    program = torch.export.export(
        copy.deepcopy(model), problem.inputs, dynamic_shapes=dynamic, strict=problem.strict
    )
    return lambda: torch_tensorrt.dynamo.compile(program, inputs=list(problem.inputs), **options)


def _specialize(built: Any, inputs: tuple[torch.Tensor, ...], problem: Problem) -> None:
    """TensorRT-RTX compiles kernels for the sizes that it sees, in the background."""
    if problem.dynamic and isinstance(built, torch.fx.GraphModule):
        for _ in range(10):
            built(*inputs)
            time.sleep(0.25)


def _memory(built: Any) -> tuple[int | None, int | None]:
    """The engines with the scratch memory that they ask for, and that alone."""
    import tensorrt as trt  # torch_tensorrt provides the name

    plans = [m.serialized_engine for m in built.modules() if getattr(m, "serialized_engine", None)]
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    scratch = sum(runtime.deserialize_cuda_engine(plan).device_memory_size_v2 for plan in plans)
    return (sum(map(len, plans)) + scratch, scratch) if plans else (None, None)
