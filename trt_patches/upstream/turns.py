"""An engine has one execution context, which one thread and one stream may use at a time."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from .compiled import gpu_of
from .pytorch import current_stream_handle


class Turn:
    """Entering waits for the other threads, and has the current stream wait for the last one."""

    def __init__(self, gpu: int) -> None:
        self._gpu, self._lock = gpu, threading.RLock()
        self._stream: Any = None  # on which the engine's memory was last in use

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            last = self._stream
            is_new = last is None or current_stream_handle(self._gpu) != last.cuda_stream
            if is_new and not torch.cuda.is_current_stream_capturing():
                self._stream = torch.cuda.current_stream(self._gpu)
                if last is not None:
                    self._stream.wait_stream(last)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *error: object) -> None:
        self._lock.release()


# Nothing is kept on an engine, since it may be pickled.
_held: WeakKeyDictionary[Any, Turn] = WeakKeyDictionary()  # by the modules that use them
_by_identity: WeakValueDictionary[int, Turn] = WeakValueDictionary()
_lookup = threading.Lock()


def turn_at(module: Any) -> Turn:
    """From 2.12, a module and its deep copies wrap one engine, which may not be hashable."""
    engine = getattr(module, "engine", None)
    identity = id(module if engine is None else engine)
    with _lookup:
        turn = _by_identity.get(identity) or Turn(gpu_of(module))
        _held[module] = _by_identity[identity] = turn
    return turn
