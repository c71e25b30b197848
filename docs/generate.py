"""Rewrites the generated tables in the docs.

    python docs/generate.py [--operators FILE] [--zoo FILE] [--catalogues FILE]

Each file is from `tests/run.py --json` with that suite. A page that needs one of them stays as it
is without it.
"""

from __future__ import annotations

import argparse
import json
import re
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
_RESULTS = {
    "ok": "one engine",
    "fallback": "partly in PyTorch",
    "split": "several parts of its ranges",
    "unexportable": "unexportable by PyTorch",
    "skipped": "not built",
}


def _table(head: Row, rows: Iterable[Row]) -> str:
    cells = ([cell.replace("|", r"\|") for cell in row] for row in rows)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ("---",) * len(head), *cells))


def _links(name: str) -> str:
    return ", ".join(f"[#{url.rpartition('/')[2]}]({url})" for url in record(name).reports)


def _patches() -> Iterator[Row]:
    for name in NAMES:
        patch = record(name)
        span = " to ".join(sorted({patch.first, patch.last}))
        yield (
            f"`{name}`",
            "all" if patch.releases == RELEASES else span,
            f"{patch.fault} {_links(name)}".strip(),
            patch.fix,
        )


def _symptoms() -> list[Row]:
    pairs = ((text, name) for name in NAMES for text in record(name).symptoms)
    return [
        (f"`` {text} ``" if "`" in text else f"`{text}`", f"`{name}`", _links(name))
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
            plain = re.sub(r"\.default|<function | at 0x\w+>", "", detail)
            reasons[name].update(plain.split("; "))
    for name, found in sorted(marks.items()):
        cells = ("".join(found.get((d, s), "·") for s in ("static", "dynamic")) for d in _DTYPES)
        yield (
            f"`{name.removeprefix('nn.functional.')}`",
            *cells,
            "; ".join(sorted(reasons[name])).replace("aten.", ""),
        )


def _zoo(zoo: Path) -> Iterator[Row]:
    for name, (verdict, detail) in sorted(json.loads(zoo.read_text()).items()):
        engines, _, left = detail.removeprefix("engines: ").partition("; ")
        left = re.sub(r"aten\.|\.(default|Tensor)", "", left)
        cells = (
            (engines, left) if verdict in ("ok", "fallback") else ("", f"**{verdict}**: {detail}")
        )
        yield (name.removeprefix("zoo_"), *cells)


def _catalogues(results: Path) -> Iterator[Row]:
    names = defaultdict(list)
    for entry, (verdict, _) in sorted(json.loads(results.read_text()).items()):
        kind, name = entry.split()
        names[_RESULTS.get(verdict, f"**{verdict}**"), kind].append(name)
    for (result, kind), found in sorted(names.items()):
        yield result, kind, str(len(found)), ", ".join(found)


def pages(
    sweep: Path | None = None, zoo: Path | None = None, catalogues: Path | None = None
) -> dict[Path, str]:
    """What each page should hold."""
    tables = {
        "patches.md": [
            _table(("name", "releases", "fault", "fix"), _patches()),
            _table(("error text", "patch", "upstream's reports"), _symptoms()),
        ],
        "options.md": [_table(("option", "becomes"), ((f"`{r.name}`", r.meaning) for r in TABLE))],
    }
    if sweep:
        tables["operators.md"] = [_table(("operator", *_DTYPES, "in PyTorch"), _operators(sweep))]
    if zoo:
        head: Row = ("architecture", "engines", "in PyTorch")
        tables["zoo.md"] = [_table(head, _zoo(zoo))]
    if catalogues:
        head = ("result", "catalogue", "count", "entries")
        tables["architectures.md"] = [_table(head, _catalogues(catalogues))]
    texts = {}
    for name, parts in tables.items():
        path = Path(__file__).with_name(name)
        around = zip(_GENERATED.split(path.read_text()), [*parts, ""], strict=True)
        texts[path] = "".join(prose + table for prose, table in around)
    return texts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in ("--operators", "--zoo", "--catalogues"):
        parser.add_argument(option, type=Path, metavar="FILE")
    args = parser.parse_args()
    for path, text in pages(args.operators, args.zoo, args.catalogues).items():
        path.write_text(text)
