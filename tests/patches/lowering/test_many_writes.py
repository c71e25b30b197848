import pytest
import torch
from support.harness import check, dim, rand, seen

ROWS = 12


@pytest.fixture(autouse=True)
def _short_loops(monkeypatch):
    monkeypatch.setattr("trt_patches.patches.lowering.many_writes._LEAST_WRITES", 8)


def fills(x, row):
    for n in range(ROWS):
        x[n] = row * n
    return x.sum(0)


def recurs_backwards(x, row):
    for n in range(2, ROWS):
        x[-n] += x[1 - n] * 0.5
    return x * row


def skips_and_repeats(x, row):
    for n in range(ROWS):
        x[n % 7 * 2 + n % 2] = row + x[n % 5]
    return x[3]


def reads_all_midway(x, row):
    for n in range(ROWS):
        x[n] = row + x.sum(0) if n == ROWS - 2 else row * n
    return x * 2


def fills_one_row(x, row):
    inner = x[1].repeat(ROWS)
    for n in range(ROWS):
        inner[n] = row[n % 3] * n
    table = x.repeat(1, ROWS)
    table[2] = inner
    return table.select_scatter(inner, 0, 3)


@pytest.mark.parametrize(
    ("model", "frontend"),
    [
        (fills, "top"),
        (recurs_backwards, "torch.compile"),
        (skips_and_repeats, "top"),
        (reads_all_midway, "top"),
        (fills_one_row, "top"),
    ],
)
@pytest.mark.sample(3)
def test_a_loop_over_rows_is_a_few_writes(model, frontend):
    check(model, [(rand(16, 3), rand(3)) for _ in range(2)], frontend=frontend, atol=1e-3)
    assert len(seen.of_kind("SCATTER", "SELECT")) < 9


def test_columns_of_a_dynamic_batch():
    def by_columns(x):
        y = torch.zeros_like(x)
        for n in range(ROWS):
            y[:, n] = x[:, n].sin() + y[:, n - 1]
        return y

    check(by_columns, [(rand(n, ROWS),) for n in (3, 1)], [{0: dim("batch", 1, 8)}])
    assert len(seen.of_kind("SCATTER", "SELECT")) < 4
