"""A process for each job: all build at once, and they are then timed one at a time."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Any


@contextlib.contextmanager
def _peaks() -> Iterator[Counter[int]]:
    """The most GPU memory of each process, in MiB, as the driver sees it every 20 ms."""
    most: Counter[int] = Counter()
    query = "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,noheader,nounits -lms 20"

    def read() -> None:
        for line in watch.stdout or ():
            pid, used = map(int, line.split(","))
            most[pid] = max(most[pid], used)

    with subprocess.Popen(query.split(), stdout=subprocess.PIPE, text=True) as watch:
        (reader := threading.Thread(target=read)).start()
        try:
            yield most
        finally:
            watch.terminate()
            reader.join()


def _in_a_folder(folder: str, build: Callable[..., Any], *job: Any) -> Any:
    """A temporary folder of its own makes every cache start empty."""
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    return build(*job)


@contextlib.contextmanager
def built(
    build: Callable[..., Any], jobs: Sequence[tuple[Any, ...]]
) -> Iterator[tuple[list[tuple[ProcessPoolExecutor, Future[Any]]], Counter[int]]]:
    """Each job's process with its finished `build(*job)`, and the peaks of memory by process id."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        spawn = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in jobs]
        with _peaks() as peaks:
            builds = [
                pool.submit(_in_a_folder, folder, build, *job)
                for pool, job in zip(pools, jobs, strict=True)
            ]
            wait(builds)
        yield list(zip(pools, builds, strict=True)), peaks
