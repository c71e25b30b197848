"""Runs the contenders in rounds: those of a round build side by side, then are timed in turn."""

from __future__ import annotations

import contextlib
import gc
import logging
import multiprocessing
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.environment import environment, summary
from trt_patches.errors import one_line

from . import timing
from .workload import DEVICE, Problem, Workload

Job = tuple[Workload, str]
_FIGURES = (
    "kernel_us",
    "wall_us",
    "profile",
    "build_s",
    "engine_bytes",
    "scratch_bytes",
    "correct",
    "note",
)


def rows(chosen: list[Workload], workers: int) -> Iterator[dict[str, Any]]:
    jobs = [
        (workload, contender)
        for workload in chosen
        for contender in workload.contenders
        if contender != "stock" or upstream.at_least(workload.stock_since)
    ]
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, contextlib.ExitStack() as stack:

        def process() -> ProcessPoolExecutor:
            return stack.enter_context(ProcessPoolExecutor(1, spawn, _start))

        processes = [process() for _ in range(workers)]
        for first in range(0, len(jobs), workers):
            together = jobs[first : first + workers]
            ready, turn = manager.Barrier(len(together)), manager.Lock()
            started = [
                own.submit(_row, job, ready, turn)
                for own, job in zip(processes, together, strict=False)
            ]
            for place, future in enumerate(started):
                yield (row := future.result())
                if "CUDA error" in (row["note"] or ""):  # it would fail every later call too
                    processes[place].shutdown()
                    processes[place] = process()


def _start() -> None:
    from .contenders import prepared  # importing Torch-TensorRT needs the GPU

    warnings.simplefilter("ignore")
    logging.getLogger("torch_tensorrt").setLevel(logging.ERROR)
    for contender in ("stock", "patched"):  # so that no row pays for the first imports
        with prepared(Problem(torch.relu, (torch.ones(2, device=DEVICE),)), contender, {}) as call:
            timing.times(call)
    gc.freeze()  # nor for collecting garbage among them


def _row(job: Job, ready: Any, turn: Any) -> dict[str, Any]:
    from .contenders import prepared

    workload, contender = job
    row: dict[str, Any] = {"workload": workload.name, "group": workload.group}
    row |= (
        {"contender": contender} | dict.fromkeys(_FIGURES) | {"environment": summary(environment())}
    )
    try:
        with contextlib.ExitStack() as stack:
            try:
                gc.collect()
                torch.cuda.empty_cache()  # the other processes need the last round's memory
                torch.manual_seed(0)
                call = stack.enter_context(prepared(workload.make(), contender, row))
            finally:
                ready.wait()
            with turn:
                row["kernel_us"], row["wall_us"], row["profile"] = timing.times(call)
        if not row["profile"]:
            row["note"] = row["note"] or "wall time stands for kernel time"
    except Exception as error:
        row["correct"], row["note"] = False, one_line(error)
    return row
