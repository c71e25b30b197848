"""A process that judges cases, so that a crash or a hang costs only one of them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from typing import Any

from trt_patches import state
from trt_patches.errors import one_line
from trt_patches.patching.edits import Edits

from .verdict import Verdict

_START_SECONDS = 300
_EXIT_SECONDS = 5


class CannotStart(RuntimeError):
    """Torch-TensorRT cannot be imported."""


class Worker:
    def __init__(self, patched: bool, limit: float) -> None:
        self._patched, self._limit = patched, limit
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._patched), daemon=True)
        self._process.start()
        theirs.close()
        self._greeting: dict[str, Any] | None = None

    def greeting(self) -> dict[str, Any]:
        """Waits for the worker to start, and returns the names of its cases and its environment."""
        if self._greeting is None:
            try:
                self._greeting = self._receive(_START_SECONDS)
            except (EOFError, TimeoutError):
                raise CannotStart("importing torch_tensorrt crashed or hung") from None
        if "error" in self._greeting:
            raise CannotStart(self._greeting["error"])
        return self._greeting

    def submit(self, number: int) -> None:
        if not self._process.is_alive():
            self._start()
        self.greeting()
        self._pipe.send(number)
        self._deadline = time.monotonic() + self._limit

    def verdict(self) -> Verdict:
        try:
            verdict, healthy = self._receive(max(self._deadline - time.monotonic(), 0))
        except TimeoutError:
            verdict, healthy = Verdict("timeout", f"no result in {self._limit:g} s"), False
        except (EOFError, ConnectionError):
            verdict, healthy = Verdict("error", "the process died"), False
        if not healthy:
            self.close()
        assert isinstance(verdict, Verdict)
        return verdict

    def close(self) -> None:
        self._pipe.close()  # which ends an idle worker
        self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()

    def _receive(self, seconds: float) -> Any:
        if not self._pipe.poll(seconds):
            raise TimeoutError
        return self._pipe.recv()


def _serve(pipe: Connection, patched: bool) -> None:
    quiet = os.open(os.devnull, os.O_WRONLY)  # unpatched failures are loud
    os.dup2(quiet, 1)
    os.dup2(quiet, 2)
    try:
        import torch

        from trt_patches.environment import environment

        from .judge import all_cases, judge, prepare

        if not patched:
            state.revert()
        prepare(edits := Edits())
        table, gpu = all_cases(), torch.cuda.is_available()
        pipe.send({"environment": environment(), "cases": [(c.name, p) for p, c in table]})
    except Exception as error:
        pipe.send({"error": one_line(error)})
        return
    with edits, contextlib.suppress(EOFError):
        while True:
            verdict, healthy = judge(table[pipe.recv()][1], gpu), True
            try:
                torch.ones(1, device="cuda" if gpu else "cpu").item()
            except RuntimeError:  # an engine has broken the CUDA context
                healthy = False
            pipe.send((verdict, healthy))
