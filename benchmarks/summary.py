"""The figures that the rows add up to."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_AGAINST_STOCK = {"kernel time": "kernel_us", "build time": "build_s", "memory": "engine_bytes"}


def lines(rows: list[dict[str, Any]]) -> Iterator[str]:
    table: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for row in rows:
        if row["kernel_us"] and row["correct"] is not False:
            table[row["group"], row["workload"]][row["contender"]] = row
    leads = [
        min(found["eager"]["kernel_us"], found["inductor"]["kernel_us"])
        / found["patched"]["kernel_us"]
        for (group, _), found in table.items()
        if group == "ops" and {"eager", "inductor", "patched"} <= set(found)
    ]
    if leads:
        lead = statistics.geometric_mean(leads)
        yield f"faster of eager and Inductor / patched, geometric mean of {len(leads)}: {lead:.2f}"
    both = {name: found for (_, name), found in table.items() if {"stock", "patched"} <= set(found)}
    for label, key in _AGAINST_STOCK.items():
        pairs = {name: (f["patched"].get(key), f["stock"].get(key)) for name, f in both.items()}
        ratios = {name: ours / theirs for name, (ours, theirs) in pairs.items() if ours and theirs}
        if not ratios:
            continue
        worst = max(ratios, key=ratios.__getitem__)
        mean = statistics.geometric_mean(ratios.values())
        figures = f"geometric mean {mean:.2f}, worst {ratios[worst]:.2f} ({worst})"
        yield f"patched / stock, {label}: {figures}"
    for (group, name), found in table.items():
        if group == "decode" and {"inductor", "patched+cudagraphs"} <= set(found):
            ratio = found["patched+cudagraphs"]["wall_us"] / found["inductor"]["wall_us"]
            yield f"patched / Inductor, wall time with CUDA graphs: {ratio:.2f} ({name})"
