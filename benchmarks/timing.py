"""Medians of kernel time and of wall time, in microseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from trt_patches.tuning.measuring import detaching

_CALLS = 30
_SLOW_US = 20_000  # such a call is a loop of more kernels than the profiler can take


def wall(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def kernels(call: Callable[[], object]) -> list[list[tuple[str, float]]]:
    """For each of several calls, the kernels and copies that it ran and their durations."""
    for _ in range(3):  # the profiler can lose events
        with detaching(), profile(activities=[ProfilerActivity.CUDA]) as recorded:
            for _ in range(_CALLS):
                wall(call)
        assert recorded.profiler is not None
        events = [
            e for e in recorded.profiler.kineto_results.events() if e.device_type().name == "CUDA"
        ]
        found = [
            (e.name(), e.duration_ns() / 1000) for e in sorted(events, key=lambda e: e.start_ns())
        ]
        each, odd = divmod(len(found), _CALLS)
        if each and not odd:
            return [found[start : start + each] for start in range(0, len(found), each)]
    raise RuntimeError(f"the profiler saw {len(found)} kernels in {_CALLS} calls")


def times(call: Callable[[], object]) -> tuple[float, float, list[tuple[str, float]]]:
    """Kernel time, wall time, and one call's kernels. Without those, wall time stands for both."""
    if min(wall(call) for _ in range(2)) > _SLOW_US:
        whole = statistics.median(wall(call) for _ in range(3))
        return whole, whole, []
    whole = statistics.median(wall(call) for _ in range(_CALLS))
    runs = kernels(call)
    return statistics.median(sum(us for _, us in run) for run in runs), whole, runs[_CALLS // 2]
