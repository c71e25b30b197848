"""Whole models beside Inductor: python -m benchmarks.latency [-k TEXT] [--json FILE] [--chart FILE]

Each contender compiles in a process of its own, all at once. They are then timed one at a time,
in several rounds, since other work on the host can slow one round down.
"""

from __future__ import annotations

import argparse
import atexit
import contextlib
import fcntl
import gc
import json
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import trt_patches
from trt_patches.environment import environment, summary
from trt_patches.errors import one_line
from trt_patches.patching.edits import Edits

from . import chart, services, workers
from .timing import wall

CONTENDERS = ("eager", "inductor", "stock", "patched", "static", "tuned")
_ROUNDS = 3
Row = dict[str, Any]
_ready: list[tuple[Row, Any, torch.Tensor]] = []  # in a worker: a row, its call and its answer
_kept = contextlib.ExitStack()
atexit.register(_kept.close)


@torch.no_grad()
def _build(name: str, contender: str) -> int:
    """Eager shares Inductor's process."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if contender == "stock":
        trt_patches.revert()
    if contender != "inductor":
        import torch_tensorrt  # noqa: F401
    service = services.service(name)
    answers = {size: service.exact(call).cpu() for size, call in service.timed.items()}
    torch.cuda.empty_cache()
    start, about = time.perf_counter(), {"model": name, "environment": summary(environment())}
    modules = _modules(service, contender, about)
    for who, module in modules.items():
        for size, (args, kwargs) in reversed(service.timed.items()):
            call = lambda run=module, args=args, kwargs=kwargs: run(*args, **kwargs)  # noqa: E731
            for _ in range(4):
                wall(call)
            _ready.append(({"size": size, "contender": who} | about, call, answers[size]))
    for row, _, _ in _ready:
        row["build_s"] = time.perf_counter() - start
    del service, modules
    gc.collect()
    torch.cuda.empty_cache()
    return os.getpid()


def _in_turn(measure: Callable[..., Any], *args: Any) -> Any:
    """The searches run side by side, and would disturb each other's timings."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return measure(*args)


def _modules(service: services.Service, contender: str, about: Row) -> dict[str, Any]:
    if contender == "inductor":
        model = service.in_pytorch()
        for args, _ in service.timed.values() if service.ends else ():
            for x in args:
                ranged = range(1 if x.is_floating_point() else 2)
                torch._dynamo.maybe_mark_dynamic(x, [axis for axis in ranged if x.shape[axis] > 1])
        return {"inductor": torch.compile(model, mode="reduce-overhead"), "eager": model}
    from trt_patches.pipeline.outline import dynamic_engines
    from trt_patches.tuning import measuring
    from trt_patches.upstream.specialization import SPECIALIZED, kernels

    if contender == "tuned":
        with Edits() as edits:
            edits.intercept(measuring.measure, _in_turn)
            module, report, _ = service.tune()
        about |= {"choice": report.choice, "report": str(report)}
    elif contender == "static":
        *_, (largest, _) = service.timed.values()
        module = service.compile(static_shapes=[[x.shape for x in largest]])
    else:
        module = service.compile()
    engines = [e for part in getattr(module, "parts", [module]) for e in dynamic_engines(part)]
    _kept.enter_context(kernels(engines, SPECIALIZED))  # as in a warm service
    return {contender: module}


@torch.no_grad()
def _time() -> list[Row]:
    for row, call, answer in _ready:
        median = statistics.median([wall(call) for _ in range(60)][10:])
        row["wall_us"] = min(median, row.get("wall_us", median))
        row["error"] = float((services.first(call()).float().cpu() - answer).norm() / answer.norm())
    return [row for row, _, _ in _ready]


def rows(jobs: list[tuple[str, str]]) -> Iterator[Row]:
    """`held_mb` is what a process frees as it ends, once its model is deleted where it can be."""
    with workers.built(_build, jobs) as (processes, peaks):
        for pool, _ in processes * (_ROUNDS - 1):
            with contextlib.suppress(Exception):  # the last round reports it
                pool.submit(_time).result()
        for (name, contender), (pool, build) in zip(jobs, processes, strict=True):
            try:
                peak, found = peaks[build.result()], pool.submit(_time).result()
            except Exception as error:
                yield {"model": name, "contender": contender, "failure": one_line(error)}
                continue
            before = torch.cuda.mem_get_info()[0]
            pool.shutdown()
            held = (torch.cuda.mem_get_info()[0] - before) >> 20
            yield from (row | {"peak_mb": peak, "held_mb": held} for row in found)


def ratios(found: list[Row]) -> Iterator[str]:
    times = {(r["contender"], r["model"], r["size"]): r["wall_us"] for r in found if "size" in r}
    for contender in CONTENDERS:
        over = [
            took / times["inductor", model, size]
            for (who, model, size), took in times.items()
            if who == contender != "inductor" and ("inductor", model, size) in times
        ]
        if over:
            figures = f"geometric mean {statistics.geometric_mean(over):.2f}, worst {max(over):.2f}"
            yield f"{contender} / Inductor over {len(over)} workloads: {figures}"


def _line(row: Row) -> str:
    if "failure" in row:
        return "{model:28}{contender:>17}  {failure:.200}".format(**row)
    figures = (
        "{wall_us:7.0f} us, error {error:.1e}, {build_s:4.0f} s, {held_mb} MiB, peak {peak_mb}"
    )
    return ("{model:28}{size:>7}{contender:>10}" + figures).format(**row)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latency", description=__doc__)
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only models with this in their name"
    )
    parser.add_argument("--without", action="append", default=[], choices=CONTENDERS[1:])
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw them")
    args = parser.parse_args()
    names = services.chosen(parser, args.k)
    found = []
    for some in (CONTENDERS[1:-1], CONTENDERS[-1:]):  # `tune` measures, so it gets a quieter GPU
        jobs = [(name, who) for who in some if who not in args.without for name in names]
        for row in rows([job for job in jobs if job[1] != "static" or job[0] in services.RANGED]):
            found.append(row)
            print(_line(row), flush=True)
            if args.json:
                args.json.write_text(json.dumps(found, indent=1))
    print(*ratios(found), sep="\n")
    if args.chart:
        chart.draw_models(found, args.chart)


if __name__ == "__main__":
    main()
