"""The wall time of some calls, and the time of their kernels by the kind of layer."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from trt_patches.diagnose.samples import Sample
from trt_patches.diagnose.snapshot import Snapshot
from trt_patches.fx.nodes import tensors_of

ATTENTION, CONVOLUTIONS, PRODUCTS, OTHER = "attention", "convolutions", "products", "all else"
# The first that matches a kernel's name wins. cuDNN's changes of layout count as all else, since
# a convolution between engines needs none.
_KERNELS = {
    ATTENTION: "mha|sdpa|flash|attention",
    CONVOLUTIONS: "conv(?!ert)|fprop|dgrad",
    PRODUCTS: "gemm|gemv|matmul|nvjet|splitk",
    OTHER: "",
}
KINDS = tuple(_KERNELS)
_ROUNDS, _WARM_UPS, _CALLS = 2, 4, 50
_DETACH = "TEARDOWN_CUPTI"
Kernels = list[tuple[str, float]]  # the names and times of those that one call launches


@dataclass(frozen=True)
class Timing:
    """In microseconds, for each sample."""

    wall: tuple[float, ...]
    kernels: tuple[dict[str, float], ...]

    def relative_to(self, other: Timing) -> float:
        ratios = (ours / theirs for ours, theirs in zip(self.wall, other.wall, strict=True))
        return statistics.geometric_mean(ratios)


def kind_of(kernel: str) -> str:
    return next(kind for kind, words in _KERNELS.items() if re.search(words, kernel.lower()))


@contextlib.contextmanager
def detaching() -> Iterator[None]:
    """Has the profiler detach CUPTI as it ends, or else all later launches would be slower.

    It does so from a thread of its own, in the first call to CUDA after that has started. That
    thread attaches CUPTI again unless the variable is still set. If an earlier profile has left
    CUPTI attached, the profiler detaches as it starts, and records no kernel.
    """
    with contextlib.ExitStack() as stack:
        if _DETACH not in os.environ:
            os.environ[_DETACH] = "1"
            stack.callback(os.environ.pop, _DETACH)
        yield
        for _ in range(10):
            time.sleep(0.01)
            torch.cuda.synchronize()


def measure(module: Callable[..., Any], samples: Sequence[Sample]) -> Timing:
    figures = [_measure(module, sample.copy()) for sample in samples]
    return Timing(*map(tuple, zip(*figures, strict=True)))


def _measure(module: Callable[..., Any], sample: Sample) -> tuple[float, dict[str, float]]:
    """The fastest call counts, since other work on the GPU can only add to the time."""

    state = Snapshot(module, None, tensors_of((sample.args, sample.kwargs)))

    def call() -> float:
        state.restore()  # or else a cache would fill up
        torch.cuda.synchronize()
        start = time.perf_counter()
        module(*sample.args, **sample.kwargs)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    walls, profiles = [], []
    for _ in range(_ROUNDS):
        walls += [call() for _ in range(_WARM_UPS + _CALLS)][_WARM_UPS:]
        state.restore()
        torch.cuda.synchronize()
        with detaching(), profile(activities=[ProfilerActivity.CUDA]) as recorded:
            module(*sample.args, **sample.kwargs)
            torch.cuda.synchronize()
        events = (event for event in recorded.events() if event.device_type.name == "CUDA")
        profiles.append([(event.name, event.device_time) for event in events])
    return min(walls), by_kind(profiles)


def by_kind(profiles: Sequence[Kernels]) -> dict[str, float]:
    """Each kernel of the fullest profile counts with its least time in any of them.

    A kernel's time includes that of another process which takes its turn on the GPU meanwhile.
    """
    numbered = []
    for kernels in profiles:
        counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
        numbered.append({(name, next(counters[name])): took for name, took in kernels})
    times = dict.fromkeys(KINDS, 0.0)
    for kernel in max(reversed(numbered), key=len):
        times[kind_of(kernel[0])] += min(each[kernel] for each in numbered if kernel in each)
    return times
