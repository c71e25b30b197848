"""Captures the writes at the end of a call side by side, where they do not touch each other.

A decoder writes a few rows to two caches in each layer. Each of those kernels uses little of the
GPU, and one after the other they take a twentieth of a step.
"""

from __future__ import annotations

from itertools import chain, product
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trt_patches.upstream.pytorch import tree_leaves

from . import driver

_WRITES = torch.ops.aten.index_put_.default, torch.ops.aten.copy_.default
_MOST_ABREAST = 64


def _may_overlap(pair: tuple[range, range]) -> bool:
    first, second = pair
    return first.start < second.stop and second.start < first.stop


def _addresses(x: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())


class SideBySide(TorchFunctionMode):
    """After each write, the stream waits for it and for all those that run beside it."""

    def __init__(self) -> None:
        super().__init__()
        self._start: list[int] = []  # the nodes that the latest writes wait for
        self._count: int | None = None  # of the nodes after them, if another may join them
        self._written: list[range] = []
        self._read: dict[range, Tensor] = {}  # they are kept, so that no write reuses their memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not any(func is write for write in _WRITES):
            return func(*args, **kwargs)
        target = _addresses(args[0])
        read = {_addresses(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}
        count, ends = driver.progress()
        pairs = chain(product([target], self._read), product(read, self._written))
        is_full = len(self._written) == _MOST_ABREAST
        if count != self._count or is_full or any(map(_may_overlap, pairs)):
            self._start, self._written, self._read = ends, [], {}
        driver.follow(self._start)
        result = func(*args, **kwargs)
        after, own = driver.progress()
        driver.follow([*{*own, *ends}.difference(self._start)] or self._start)
        self._written.append(target)
        self._read |= read
        # Several kernels may pass on a temporary, whose memory the next write would reuse.
        self._count = after if after <= count + 1 else None
        return result
