"""python -m benchmarks [-k TEXT] [--group NAME] [-j N] [--json FILE] [--chart FILE]"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from operator import itemgetter
from pathlib import Path
from typing import Any

from . import chart, decode, grid, models, operators, running
from .summary import lines
from .workload import DEVICE, Workload

_GROUPS = ("ops", "dynamic", "scale", "models", "decode", "grid")


def _run(chosen: list[Workload], workers: int, output: Path | None) -> list[dict[str, Any]]:
    rows = []
    done = itertools.groupby(running.rows(chosen, workers), itemgetter("group", "workload"))
    for number, ((group, name), found) in enumerate(done, 1):
        print(f"[{number}/{len(chosen)}] {group}: {name}", flush=True)
        for row in found:
            rows.append(row)
            print(_line(row), flush=True)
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
    parser.add_argument("-j", type=int, default=1, metavar="N", help="build N at a time")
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
    if args.j < 1:
        parser.error("-j must be at least 1")
    if DEVICE != "cuda":
        parser.error("the benchmarks need a GPU")
    rows = _run(chosen, args.j, args.json)
    print("", rows[0]["environment"], *lines(rows), sep="\n")
    if args.chart:
        chart.draw(rows, args.chart)
    return int(any("patched" in row["contender"] and not row["correct"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
