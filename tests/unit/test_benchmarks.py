"""The parts of the benchmarks that need no GPU."""

import copy
import pickle

import pytest
import torch
from support.harness import TARGET, check, python, torch_tensorrt

import trt_patches
from benchmarks import chart, decode, grid, models, operators, summary

pytestmark = pytest.mark.once


def rows(workload, **times):
    shared = {"workload": workload, "group": "ops", "build_s": 1, "environment": ""}
    return [shared | {"contender": c, "kernel_us": t, "correct": True} for c, t in times.items()]


ROWS = [
    *rows("a", eager=8, inductor=20, stock=4, patched=1),
    *rows("b", eager=9, inductor=2, stock=4, patched=4),
]
DECODE = [
    row | {"group": "decode", "wall_us": 10 + row["kernel_us"]}
    for row in rows("c", inductor=10, **{"patched+cudagraphs": 20})
]


def test_decoding_is_judged_by_wall_time():
    [line] = summary.lines(DECODE)
    assert line.endswith("1.50 (c)")


@pytest.mark.parametrize("as_inputs", [False, True])
def test_a_small_decode_step_is_right_and_repeats_no_cache(as_inputs):
    step = decode.step(2, 32, as_inputs, layers=1, heads=4, groups=2)
    compiled = check(step.model, [step.inputs], atol=step.atol)
    assert "grouped_attention" in compiled.meta["trt_patches"]["changed_by"]


@pytest.mark.parametrize("name", grid.OPERATORS)
@pytest.mark.sample(3)
def test_the_least_of_the_grid_is_right(name):
    problem = grid.problem(name, grid.SHAPES[0], dynamic=True)
    check(problem.model, [problem.inputs], problem.dynamic)


def test_the_lead_is_over_the_faster_rival():
    lead, against_stock, _ = summary.lines(ROWS)
    assert lead.endswith("of 2: 2.00")
    assert against_stock.endswith("geometric mean 0.50, worst 1.00 (b)")


def test_a_wrong_result_does_not_count():
    wrong = [row | {"correct": row["kernel_us"] != 1} for row in ROWS]
    assert next(summary.lines(wrong)).endswith("of 1: 0.50")


def test_the_chart(tmp_path):
    pytest.importorskip("matplotlib")
    chart.draw(ROWS + DECODE, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_there_are_eleven_operators():
    assert len({w.name for w in operators.workloads() if w.group == "ops"}) == 11


def test_workloads_can_be_sent_to_another_process():
    every = [w for part in (operators, models, decode, grid) for w in part.workloads()]
    assert [w.name for w in pickle.loads(pickle.dumps(every))] == [w.name for w in every]


def test_a_filter_that_matches_nothing_is_an_error():
    assert "no workload" in python("-m", "benchmarks", "nonesuch", ok=False).stderr


def test_a_llama_from_transformers_gets_the_same_rewrites():
    step = decode.llama(256, layers=1, heads=4, vocabulary=100)
    program = torch.export.export(copy.deepcopy(step.model), step.inputs, strict=step.strict)
    compiled = torch_tensorrt.dynamo.compile(program, list(step.inputs), **TARGET)
    report = trt_patches.verify(step.model, compiled, [step.inputs] * 2)
    report.raise_if_failed()
    assert {"cache_reads", "grouped_attention"} <= set(report.changed_by)
