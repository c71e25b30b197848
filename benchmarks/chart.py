"""The README's chart."""

from __future__ import annotations

from pathlib import Path
from typing import Any

_COLOURS = {"eager": "#999999", "inductor": "#e69f00", "stock": "#cc79a7", "patched": "#0072b2"}
_MARKERS = {"eager": "s", "inductor": "^", "stock": "X", "patched": "o"}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["group"] == "ops" and row["kernel_us"]]
    names = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    for number, (contender, colour) in enumerate(_COLOURS.items()):
        own = [row for row in rows if row["contender"] == contender]
        places = [names.index(row["workload"]) + 0.12 * (number - 1.5) for row in own]
        axes.scatter(
            [row["kernel_us"] for row in own],
            places,
            label=contender,
            color=colour,
            marker=_MARKERS[contender],
            zorder=2,
        )
    axes.set(xscale="log", xlabel="kernel time per call, microseconds (left is faster)")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.grid(color="#e5e5e5")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(rows[0]["environment"], fontsize=8)
    figure.savefig(path, dpi=110)
