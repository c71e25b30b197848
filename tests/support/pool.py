"""Runs many jobs in worker processes, so that a crash or a hang costs only one of them."""

import gc
import multiprocessing
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

_START_SECONDS = 300


def run_all(function, jobs, record, workers, seconds, deadline=float("inf")):
    """Calls `record(job, *function(job))` for each job. None starts after `deadline`."""
    waiting, recording = queue.SimpleQueue(), threading.Lock()
    for job in [*jobs, *[None] * workers]:
        waiting.put(job)

    def drive(_):
        pipe = process = None
        while (job := waiting.get()) is not None and time.monotonic() < deadline:
            if process is None:
                pipe, process = _start(function)
            pipe.send(job)
            try:
                *result, healthy = (
                    pipe.recv() if pipe.poll(seconds) else ("error", "timed out", False)
                )
            except (EOFError, ConnectionError):
                *result, healthy = "error", "the process died", False
            with recording:
                record(job, *result)
            if not healthy:
                process.kill()
                process = None
        if process is not None:
            process.kill()

    with ThreadPoolExecutor(workers) as threads:
        list(threads.map(drive, range(workers)))


def _start(function):
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(function, theirs))
    process.start()
    theirs.close()
    assert pipe.poll(_START_SECONDS), "a worker did not start"
    pipe.recv()
    return pipe, process


def _serve(function, pipe):
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    import torch

    from trt_patches.errors import one_line

    from .harness import DEVICE

    gc.freeze()  # each compile collects garbage, and would walk all that has been imported
    pipe.send("ready")
    while True:
        job = pipe.recv()
        try:
            with torch.no_grad():
                result = function(job)
        except Exception as error:
            result = "error", one_line(error)
        try:
            healthy = bool(torch.ones(1, device=DEVICE).item())
        except RuntimeError:  # an engine has broken the CUDA context
            healthy = False
        pipe.send((*result, healthy))
