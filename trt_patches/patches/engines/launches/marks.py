"""Finds out whether the C++ runtime has launched an engine, which it does not report.

A mark is written to the start of each output as it is allocated, and a launch overwrites it. That
makes the host wait for the GPU, so it is done only until a call with those sizes has launched.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from trt_patches.upstream import pytorch
from trt_patches.upstream.compiled import uses_cpp_runtime
from trt_patches.upstream.contexts import REFUSED_LAUNCH

aten = torch.ops.aten
_MOST_REMEMBERED = 2**16  # sets of sizes for one engine
# No bool starts with these bytes, and in fp16 and bf16 they are a NaN that no arithmetic gives.
_START = b"\xa5\xff"
_LENGTH = 8
_launched: WeakKeyDictionary[Any, set[tuple[Any, ...]]] = WeakKeyDictionary()  # by engine module
_markers: WeakKeyDictionary[Any, Marker] = WeakKeyDictionary()  # likewise, until a launch


def _head(x: Tensor) -> Tensor:
    """Its first bytes, or none if it is so small that a true result could equal the mark."""
    is_telling = x.nbytes >= 4 or x.dtype in (torch.bool, torch.float16, torch.bfloat16)
    if not (is_telling and x.nbytes and x.is_contiguous()):
        return x.new_empty(0, dtype=torch.uint8)
    return x.detach().as_strided((x.numel(),), (1,)).view(torch.uint8)[:_LENGTH]


class Marker(pytorch.TorchDispatchMode):
    """Marks the tensors that are allocated inside the operator that runs an engine."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mark = torch.frombuffer(bytearray(_START + os.urandom(_LENGTH)), dtype=torch.uint8)
        self._last: int | None = None  # the address of what the last operator allocated

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "tensorrt":
            if types:  # a subclass of Tensor unwraps itself, and then the operator comes again
                return NotImplemented
            with pytorch.on_this_thread(self):
                return pytorch.run_kernel(op, *args)
        result = op(*args, **(kwargs or {}))
        # 2.11 allocates each output in float32, and then casts it.
        is_cast = op.overloadpacket in (aten.to, aten._to_copy) and self._last == args[0].data_ptr()
        if op is aten.empty.memory_format or is_cast:
            self._last, head = result.data_ptr(), _head(result)
            head.copy_(self._mark[: len(head)], non_blocking=True)
        elif op is not aten.detach.default:
            self._last = None
        return result

    def is_left_in(self, outputs: Any) -> bool:
        heads = [_head(x) for x in pytorch.tree_leaves(outputs) if isinstance(x, Tensor)]
        return any(len(x) and torch.equal(x.cpu(), self._mark[: len(x)]) for x in heads)


def call(inner: Callable[..., Any], module: Any, *inputs: Any) -> Any:
    if not uses_cpp_runtime(module) or pytorch.is_intercepted():
        return inner(module, *inputs)
    sizes = tuple(getattr(x, "shape", x) for x in inputs if not isinstance(x, float))
    launched = _launched.setdefault(module, set())
    if sizes in launched or torch.cuda.is_current_stream_capturing():
        return inner(module, *inputs)
    # The runtime may return the same unwritten outputs again, so a mark stays after a refusal.
    # Otherwise it is new, since an old one may come back in an input that was never initialized.
    with pytorch.on_this_thread(marker := _markers.setdefault(module, Marker())):
        outputs = inner(module, *inputs)
    if marker.is_left_in(outputs):
        raise RuntimeError(REFUSED_LAUNCH)
    _markers.pop(module, None)
    if len(launched) == _MOST_REMEMBERED:
        launched.clear()
    launched.add(sizes)
    return outputs
