"""Charts of the benchmarks' rows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

PANELS = {"ops": "kernel", "decode": "wall"}  # for each group, the kind of time that counts
_STYLES = {
    "eager": ("#999999", "s"),
    "inductor": ("#e69f00", "^"),
    "stock": ("#cc79a7", "X"),
    "patched": ("#0072b2", "o"),
    "patched+cudagraphs": ("#009e73", "D"),
    "static": ("#56b4e9", "P"),
    "tuned": ("#009e73", "D"),
}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    timed = {g: [row for row in rows if row["group"] == g and row["kernel_us"]] for g in PANELS}
    panels = {group: found for group, found in timed.items() if found}
    heights = [2 + len({row["workload"] for row in found}) for found in panels.values()]
    figure = Figure(figsize=(9, 1 + 0.3 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (group, found) in zip(column, panels.items(), strict=True):
        _panel(axes, found, PANELS[group])
    marks = {mark.get_label(): mark for axes in column for mark in axes.collections}
    figure.legend(handles=marks.values(), loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(rows[0]["environment"], fontsize=8)
    figure.savefig(path, dpi=110)


def draw_models(rows: list[dict[str, Any]], path: Path) -> None:
    """The README's chart."""
    from matplotlib.figure import Figure

    timed = [row | {"workload": "{model}, {size}".format(**row)} for row in rows if "size" in row]
    figure = Figure(figsize=(9, 5), layout="constrained")
    _panel(figure.subplots(), timed, "wall")
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(max((row["environment"] for row in timed), key=len), fontsize=8)
    figure.savefig(path, dpi=110)


def _panel(axes: Any, rows: list[dict[str, Any]], kind: str) -> None:
    names = list(dict.fromkeys(row["workload"] for row in rows))
    for number, (contender, (colour, marker)) in enumerate(_STYLES.items()):
        if own := [row for row in rows if row["contender"] == contender]:
            times = [row[f"{kind}_us"] for row in own]
            places = [names.index(row["workload"]) + 0.1 * (min(number, 4) - 2) for row in own]
            axes.scatter(times, places, label=contender, color=colour, marker=marker, zorder=2)
    axes.set(xscale="log", xlabel=f"{kind} time per call, microseconds (left is faster)")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.grid(color="#e5e5e5")
