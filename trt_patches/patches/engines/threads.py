"""One compile at a time, and one call at a time for each engine, on the CPU and on the GPU."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter
from trt_patches.upstream import entries
from trt_patches.upstream.compiled import uses_cpp_runtime
from trt_patches.upstream.pytorch import is_being_traced
from trt_patches.upstream.turns import turn_at

PATCH = Patch(
    fault="In the Python runtime, threads that call one compiled module get each other's results. "
    "In the C++ runtime from 2.13, CUDA streams can do the same. Threads that compile at the same "
    "time raise an error.",
    fix="Allows one call at a time for each engine and one compile at a time, and makes a new "
    "stream wait for the previous one.",
)


def _run(inner: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    with turn_at(engine):
        return inner(engine, *args, **kwargs)


def _call(inner: Callable[..., Any], module: Any, *args: Any) -> Any:
    """The C++ runtime has a lock, but from 2.13 nothing in it orders two streams."""
    is_real = uses_cpp_runtime(module) and not is_being_traced()
    return _run(inner, module, *args) if is_real else inner(module, *args)


def _compile(proceed: Proceed, call: Arguments) -> Any:
    """Tracing and the converter registry have state for the whole process.

    torch.compile holds Dynamo's lock when it gets here, so a second lock could deadlock with it.
    """
    with upstream.hook("compile_lock"):
        return proceed(call)


def install(edits: Edits) -> None:
    upstream.hook("compile_lock")
    around(edits, "run_engine", _run)
    around(edits, "call_engine", _call)
    enter(edits, ("compile", "convert_method", "cross_compile", *entries.DYNAMO), _compile)


def _from_threads(case: Case, compile: Compile) -> str | None:
    compiled, [x] = compile(case), case.samples[0]

    def mistakes(start: int) -> int:
        return sum(not torch.equal(compiled(x + n), (x + n) * 2) for n in range(start, start + 300))

    with ThreadPoolExecutor(4) as pool:
        wrong = sum(pool.map(mistakes, range(0, 1200, 300))) if x.is_cuda else 0
    return f"{wrong} of 1200 calls got another's answer" if wrong else None


def cases() -> list[Case]:
    sample = (torch.zeros(64, 256),)
    return [
        Case(
            "calls from four threads",
            lambda x: x * 2,
            [sample],
            needs_gpu=True,
            inspect=_from_threads,
        )
    ]
