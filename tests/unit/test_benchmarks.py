"""The parts of the benchmarks that need no GPU."""

import pytest
from support.harness import python

from benchmarks import chart, operators, summary

pytestmark = pytest.mark.once


def rows(workload, **times):
    shared = {"workload": workload, "group": "ops", "build_s": 1, "environment": ""}
    return [shared | {"contender": c, "kernel_us": t, "correct": True} for c, t in times.items()]


ROWS = [
    *rows("a", eager=8, inductor=20, stock=4, patched=1),
    *rows("b", eager=9, inductor=2, stock=4, patched=4),
]


def test_the_lead_is_over_the_faster_rival():
    lead, against_stock, _ = summary.lines(ROWS)
    assert lead.endswith("of 2: 2.00")
    assert against_stock.endswith("geometric mean 0.50, worst 1.00 (b)")


def test_a_wrong_result_does_not_count():
    wrong = [row | {"correct": row["kernel_us"] != 1} for row in ROWS]
    assert next(summary.lines(wrong)).endswith("of 1: 0.50")


def test_the_chart(tmp_path):
    pytest.importorskip("matplotlib")
    chart.draw(ROWS, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_there_are_eleven_operators():
    assert len({w.name for w in operators.workloads() if w.group == "ops"}) == 11


def test_a_filter_that_matches_nothing_is_an_error():
    assert "no workload" in python("-m", "benchmarks", "nonesuch", ok=False).stderr
