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
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from typing import Any

import torch

_NON_BLOCKING = _THREAD_LOCAL = _REPLACE = 1
_ON_DEVICE = 2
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


def _stream() -> c_void_p:
    return c_void_p(torch.cuda.current_stream().cuda_stream)


def _size_of(graph: c_void_p) -> int:
    _call("cuGraphGetNodes", graph, None, byref(count := c_size_t()))
    return count.value


def progress() -> tuple[int, list[int]]:
    """How many nodes the current stream has captured, and those that the next one will follow."""
    graph, nodes, count = c_void_p(), ctypes.POINTER(c_void_p)(), c_size_t()
    answers = byref(ctypes.c_int()), None, byref(graph), byref(nodes), byref(count)
    _call("cuStreamGetCaptureInfo_v2", _stream(), *answers)
    ends = nodes[: count.value]
    return _size_of(graph), ends


def follow(nodes: Sequence[int]) -> None:
    """Makes the next node that the current stream captures wait for just those."""
    given = (c_void_p * len(nodes))(*nodes)
    _call("cuStreamUpdateCaptureDependencies", _stream(), given, c_size_t(len(nodes)), _REPLACE)


class _Side(ctypes.Structure):
    """The source or the target in a `CUDA_MEMCPY3D`."""

    _fields_ = (
        ("offsets", c_size_t * 4),
        ("memory", ctypes.c_int),
        ("host", c_void_p),
        ("address", c_ulonglong),
        ("array_and_pitch", c_size_t * 4),
    )


class _Transfer(ctypes.Structure):
    _fields_ = (("source", _Side), ("target", _Side), ("extent", c_size_t * 3))


class Copy:
    """Captures a copy between two dense tensors. `Graph.move` can then change either address."""

    def __init__(self, source: torch.Tensor, target: torch.Tensor) -> None:
        sides = (_Side(memory=_ON_DEVICE, address=x.data_ptr()) for x in (source, target))
        transfer = _Transfer(*sides, (source.nbytes, 1, 1))
        self.source, self.target = transfer.source, transfer.target
        addresses = c_ulonglong(self.target.address), c_ulonglong(self.source.address)
        _call("cuMemcpyDtoDAsync_v2", *addresses, c_size_t(source.nbytes), _stream())
        _call("cuCtxGetCurrent", byref(context := c_void_p()))
        _, [node] = progress()
        self.arguments = c_void_p(node), byref(transfer), context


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

    def __init__(self, run: Callable[[], None]) -> None:
        stream, graph = _stream(), c_void_p()
        # Its nodes name the copies, so it lasts as long as the executable graph.
        weakref.finalize(self, _library().cuGraphDestroy, graph).atexit = False
        with contextlib.ExitStack() as stack:
            stack.enter_context(GATE.closed())
            if gc.isenabled():  # freeing an engine would end the capture
                gc.disable()
                stack.callback(gc.enable)
            _call("cuStreamBeginCapture_v2", stream, _THREAD_LOCAL)
            try:
                run()
            finally:
                _call("cuStreamEndCapture", stream, byref(graph))
            self.nodes, self._handle = _size_of(graph), c_void_p()
            _call("cuGraphInstantiateWithFlags", byref(self._handle), graph, c_ulonglong(0))
        weakref.finalize(self, _call, "cuGraphExecDestroy", self._handle).atexit = False

    def move(self, copy: Copy, side: _Side, address: int) -> bool:
        """It holds from the next launch on. CUDA may refuse memory of another kind."""
        if side.address == address:
            return True
        before, side.address = side.address, address
        if refused := _library().cuGraphExecMemcpyNodeSetParams(self._handle, *copy.arguments):
            side.address = before
        return not refused

    def launch(self, stream: int) -> None:
        _call("cuGraphLaunch", self._handle, c_void_p(stream))
