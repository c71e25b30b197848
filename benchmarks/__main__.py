"""python -m benchmarks [-k TEXT] [--group NAME] [--json FILE] [--chart FILE]"""

from __future__ import annotations

import argparse
import json
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.environment import environment, summary

from . import chart, decode, grid, models, operators
from .summary import lines
from .workload import DEVICE, Problem, Workload

_GROUPS = ("ops", "dynamic", "scale", "models", "decode", "grid")


def _run(chosen: list[Workload], output: Path | None) -> list[dict[str, Any]]:
    from .contenders import measure  # importing Torch-TensorRT needs the GPU

    warnings.simplefilter("ignore")
    logging.getLogger("torch_tensorrt").setLevel(logging.ERROR)
    setting, rows = summary(environment()), []
    print(setting, flush=True)
    for contender in ("stock", "patched"):  # so that no build pays for the first imports
        measure(Problem(torch.relu, (torch.ones(2, device=DEVICE),)), contender)
    for number, workload in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {workload.group}: {workload.name}", flush=True)
        torch.manual_seed(0)
        problem = workload.make()
        for contender in workload.contenders:
            if contender != "stock" or upstream.at_least(workload.stock_since):
                names = {"workload": workload.name, "group": workload.group, "contender": contender}
                rows.append(names | measure(problem, contender) | {"environment": setting})
                print(_line(rows[-1]), flush=True)
        if output:  # a run that is cut short keeps what it has
            output.write_text(json.dumps(rows, indent=1))
    return rows


def _line(row: dict[str, Any]) -> str:
    parts = [f"  {row['contender']:18}"]
    if row["kernel_us"]:
        parts.append(f"kernel {row['kernel_us']:9.1f} us, wall {row['wall_us']:9.1f} us")
    if row["build_s"]:
        parts.append(f"build {row['build_s']:.1f} s")
    if row["engine_bytes"]:
        parts.append(f"engine {row['engine_bytes'] / 1e6:.1f} MB")
    if row["note"]:
        parts.append(("WRONG: " if row["correct"] is False else "") + row["note"][:120])
    return "  ".join(parts)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=sys.modules[__package__].__doc__
    )
    parser.add_argument(
        "name", nargs="?", default="", help="only workloads with this in their name"
    )
    parser.add_argument("-k", dest="text", metavar="TEXT", help="the same")
    parser.add_argument(
        "--group", action="append", choices=(*_GROUPS, "all"), help="may be repeated (default: ops)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw ops and decode")
    args = parser.parse_args()
    groups = _GROUPS if "all" in (args.group or ()) else args.group or ["ops"]
    every = [w for part in (operators, models, decode, grid) for w in part.workloads()]
    text = args.text or args.name
    chosen = [
        w for group in groups for w in every if w.group == group and text.lower() in w.name.lower()
    ]
    if not chosen:
        parser.error(
            f"no workload in {', '.join(groups)} has {text!r} in its name; try --group all"
        )
    if args.chart and not any(workload.group in chart.PANELS for workload in chosen):
        parser.error("the chart shows the groups ops and decode")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a directory")
    if DEVICE != "cuda":
        parser.error("the benchmarks need a GPU")
    rows = _run(chosen, args.json)
    print("", *lines(rows), sep="\n")
    if args.chart:
        chart.draw(rows, args.chart)
    return int(any("patched" in row["contender"] and not row["correct"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
