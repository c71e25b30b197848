"""Rewrites the generated tables in the docs.

    python docs/generate.py [SWEEP.json]

The file is from `tests/run.py operators --json`. Without one, operators.md stays as it is.
"""

from __future__ import annotations

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from trt_patches.patches.entry.options.table import TABLE
from trt_patches.patching.catalog import NAMES, record
from trt_patches.patching.patch import RELEASES

Row = tuple[str, ...]
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)
_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")
_MARKS = {"ok": "E", "fallback": "P", "wrong": "**wrong**", "error": "**error**"}


def _table(head: Row, rows: Iterable[Row]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ("---",) * len(head), *rows))


def _patches() -> Iterator[Row]:
    for name in NAMES:
        patch = record(name)
        span = " to ".join(sorted({patch.first, patch.last}))
        links = "".join(f" [Report]({url})." for url in patch.reports)
        yield (
            f"`{name}`",
            "all" if patch.releases == RELEASES else span,
            patch.fault + links,
            patch.fix,
        )


def _symptoms() -> list[Row]:
    pairs = ((text, name) for name in NAMES for text in record(name).symptoms)
    return [
        (f"`` {text} ``" if "`" in text else f"`{text}`", f"`{name}`")
        for text, name in sorted(pairs)
    ]


def _operators(sweep: Path) -> Iterator[Row]:
    marks: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
    reasons: dict[str, set[str]] = defaultdict(set)
    for row, (verdict, detail) in json.loads(sweep.read_text()).items():
        name, dtype, shapes = row.split()
        if verdict in _MARKS:
            marks[name][dtype, shapes] = _MARKS[verdict]
        if verdict == "fallback":
            reasons[name].update(part.replace(".default", "") for part in detail.split("; "))
    for name, found in sorted(marks.items()):
        cells = ("".join(found.get((d, s), "·") for s in ("static", "dynamic")) for d in _DTYPES)
        yield (
            f"`{name.removeprefix('nn.functional.')}`",
            *cells,
            "; ".join(sorted(reasons[name])).replace("aten.", ""),
        )


def pages(sweep: Path | None = None) -> dict[Path, str]:
    """What each page should hold."""
    tables = {
        "patches.md": [
            _table(("name", "releases", "fault", "fix"), _patches()),
            _table(("error text", "patch"), _symptoms()),
        ],
        "options.md": [_table(("option", "becomes"), ((f"`{r.name}`", r.meaning) for r in TABLE))],
    }
    if sweep:
        tables["operators.md"] = [_table(("operator", *_DTYPES, "in PyTorch"), _operators(sweep))]
    texts = {}
    for name, parts in tables.items():
        path = Path(__file__).with_name(name)
        around = zip(_GENERATED.split(path.read_text()), [*parts, ""], strict=True)
        texts[path] = "".join(prose + table for prose, table in around)
    return texts


if __name__ == "__main__":
    for path, text in pages(*map(Path, sys.argv[1:])).items():
        path.write_text(text)
