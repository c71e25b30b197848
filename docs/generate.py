"""Rewrites the tables of patches and of old options from their declarations."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from trt_patches.patches.entry.options.table import TABLE
from trt_patches.patching.catalog import NAMES, record
from trt_patches.patching.patch import RELEASES

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)


def _table(head: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ("---",) * len(head), *rows))


def _span(releases: tuple[str, ...]) -> str:
    return "all" if releases == RELEASES else " to ".join(sorted({releases[0], releases[-1]}))


def pages() -> dict[Path, str]:
    """What each page should hold."""
    tables = {
        "patches.md": _table(
            ("name", "releases", "fault", "fix"),
            ((f"`{n}`", _span(p.releases), p.fault, p.fix) for n in NAMES for p in [record(n)]),
        ),
        "options.md": _table(("option", "becomes"), ((f"`{r.name}`", r.meaning) for r in TABLE)),
    }
    paths = {Path(__file__).with_name(name): table for name, table in tables.items()}
    return {path: table.join(_GENERATED.split(path.read_text())) for path, table in paths.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
