"""Captures and launches CUDA graphs through the driver, so that other threads are not disturbed.

`torch.cuda.CUDAGraph` takes over the default random generator for all threads while it captures,
and PyTorch's streams come from a pool that other threads draw from too.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Any

import torch

_NON_BLOCKING = _THREAD_LOCAL = 1
_PATIENCE = 0.2  # seconds that a capture waits for other threads to finish synchronizing


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        _library().cuGetErrorString(status, byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"{name} failed: {(text.value or b'').decode()}")


def private_stream(gpu: int) -> torch.cuda.Stream:
    """It is never destroyed, since PyTorch keeps a cuBLAS workspace under its handle."""
    _call("cuStreamCreate", byref(handle := c_void_p()), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, gpu)


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Between two addresses on the GPU, with less work on the host than `Tensor.copy_`."""
    addresses = c_ulonglong(target), c_ulonglong(source)
    _call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(size), c_void_p(stream))


class _Gate:
    """CUDA lets no thread synchronize the whole device while a stream is being captured."""

    def __init__(self) -> None:
        self._changed, self._waiting = threading.Condition(), 0

    def synchronize(self, stock: Callable[..., Any], *args: Any) -> Any:
        with self._changed:
            self._waiting += 1
        try:
            return stock(*args)
        finally:
            with self._changed:
                self._waiting -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._waiting, _PATIENCE):
                raise TimeoutError("other threads are waiting for the GPU")
            yield


GATE = _Gate()


class Graph:
    """Holds what `run` launches on the current stream. Nothing runs until `launch` is called."""

    def __init__(self, run: Callable[[], Any]) -> None:
        stream, graph = c_void_p(torch.cuda.current_stream().cuda_stream), c_void_p()
        with contextlib.ExitStack() as stack:
            stack.enter_context(GATE.closed())
            if gc.isenabled():  # freeing an engine would end the capture
                gc.disable()
                stack.callback(gc.enable)
            _call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)
            stack.callback(_library().cuGraphDestroy, graph)
            try:
                self.result = run()
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
            _call("cuGraphGetNodes", graph, None, byref(count := c_size_t()))
            self.nodes, self._handle = count.value, c_void_p()
            _call("cuGraphInstantiateWithFlags", byref(self._handle), graph, c_ulonglong(0))
        weakref.finalize(self, _call, "cuGraphExecDestroy", self._handle).atexit = False

    def launch(self, stream: int) -> None:
        _call("cuGraphLaunch", self._handle, c_void_p(stream))
