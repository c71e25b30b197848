"""Runs the contenders in rounds: those of a round build side by side, then are timed in turn."""

from __future__ import annotations

import contextlib
import gc
import logging
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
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
_built: list[tuple[contextlib.ExitStack, Callable[[], Any]]] = []  # in a worker, until it is timed


def rows(chosen: list[Workload], workers: int) -> Iterator[dict[str, Any]]:
    jobs = [
        (workload, contender)
        for workload in chosen
        for contender in workload.contenders
        if contender != "stock" or upstream.at_least(workload.stock_since)
    ]
    processes = [_process() for _ in range(workers)]
    try:
        releases = processes[0].submit(environment)
        for first in range(0, len(jobs), workers):
            together = list(enumerate(jobs[first : first + workers]))
            builds = [processes[place].submit(_build, job) for place, job in together]
            wait(builds)
            for place, (workload, contender) in together:
                row: dict[str, Any] = {"workload": workload.name, "group": workload.group}
                row |= {"contender": contender} | dict.fromkeys(_FIGURES)
                row["environment"] = summary(releases.result())
                try:
                    row |= builds[place].result()
                    row |= processes[place].submit(_time).result()
                    if not row["profile"]:
                        row["note"] = row["note"] or "wall time stands for kernel time"
                except Exception as error:
                    row |= {"correct": False, "note": one_line(error)}
                    processes[place].shutdown()  # it has crashed, or its CUDA context may have
                    processes[place] = _process()
                yield row
    finally:
        for process in processes:
            process.shutdown(cancel_futures=True)


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _start() -> None:
    from .contenders import prepared  # importing Torch-TensorRT needs the GPU

    warnings.simplefilter("ignore")
    logging.getLogger("torch_tensorrt").setLevel(logging.ERROR)
    for contender in ("stock", "patched"):  # so that no row pays for the first imports
        with prepared(Problem(torch.relu, (torch.ones(2, device=DEVICE),)), contender, {}) as call:
            timing.times(call)
    gc.freeze()  # nor for collecting garbage among them


def _build(job: Job) -> dict[str, Any]:
    from .contenders import prepared

    workload, contender = job
    figures: dict[str, Any] = {}
    gc.collect()
    torch.cuda.empty_cache()  # the other processes need the last round's memory
    torch.manual_seed(0)
    stack = contextlib.ExitStack()
    _built.append((stack, stack.enter_context(prepared(workload.make(), contender, figures))))
    return figures


def _time() -> dict[str, Any]:
    stack, call = _built.pop()
    with stack:
        kernel, wall, profile = timing.times(call)
    return {"kernel_us": kernel, "wall_us": wall, "profile": profile}
