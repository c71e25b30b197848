"""What `self_check` costs: python -m benchmarks.self_check [-k TEXT] [--json FILE]

Each model is compiled and warmed up with the check and without it, in fresh processes that all run
at once and have empty kernel caches. It is warm once TensorRT-RTX has specialized its kernels for
the sizes of its workloads. Calls are timed afterwards, in one process at a time.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import trt_patches

from . import services, workers
from .timing import wall

_served: list[Callable[[], Any]] = []  # in a worker, until it is timed


@torch.no_grad()
def _start(name: str, is_checked: bool) -> dict[str, Any]:
    trt_patches.apply(skip=None if is_checked else "self_check")
    import torch_tensorrt  # noqa: F401

    from trt_patches.pipeline.outline import dynamic_engines
    from trt_patches.upstream.specialization import SPECIALIZED, kernels

    service = services.service(name)
    start = time.perf_counter()
    compiled = service.compile()
    compile_s = time.perf_counter() - start
    calls = [lambda call=call: compiled(*call[0], **call[1]) for call in service.calls]
    for call in calls:
        wall(call)
    with kernels(dynamic_engines(compiled), SPECIALIZED):
        for call in calls:
            wall(call)
    _served.append(calls[0])
    return {
        "pid": os.getpid(),
        "compile_s": compile_s,
        "total_s": time.perf_counter() - start,
        "pytorch_mb": torch.cuda.max_memory_reserved() / 2**20,
        "float32_mb": sum(weight.numel() for weight in service.model.parameters()) * 4 / 2**20,
        "record": getattr(compiled, "meta", {}).get("trt_patches", {}).get("self_check"),
    }


@torch.no_grad()
def _call_us() -> float:
    return statistics.median([wall(_served[0]) for _ in range(300)][100:])


def rows(names: list[str]) -> list[dict[str, Any]]:
    jobs = [(name, is_checked) for name in names for is_checked in (False, True)]
    with workers.built(_start, jobs) as (processes, peaks):
        return [
            {"model": name, "checked": is_checked, **(found := figures.result())}
            | {"peak_mb": peaks[found["pid"]], "call_us": pool.submit(_call_us).result()}
            for (name, is_checked), (pool, figures) in zip(jobs, processes, strict=True)
        ]


def line(plain: dict[str, Any], checked: dict[str, Any]) -> str:
    return (
        f"{plain['model']:28} {plain['total_s']:5.1f} s to {checked['total_s']:5.1f} s "
        f"({checked['total_s'] / plain['total_s']:.2f}), "
        f"peak {plain['peak_mb']} MiB {checked['peak_mb'] - plain['peak_mb']:+} "
        f"(weights in float32: {plain['float32_mb']:.0f}), "
        f"call {plain['call_us']:.0f} us to {checked['call_us']:.0f} us"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.self_check", description=__doc__)
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only models with this in their name"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows")
    args = parser.parse_args()
    names = services.chosen(parser, args.k)
    found = rows(names)
    if args.json:
        args.json.write_text(json.dumps(found, indent=1))
    print(torch.cuda.get_device_name(), *map(line, found[::2], found[1::2]), sep="\n")


if __name__ == "__main__":
    main()
