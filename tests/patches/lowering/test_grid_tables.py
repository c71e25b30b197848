import dataclasses

import pytest
import torch
from support.harness import check, dim, rand, seen

import trt_patches
from benchmarks import running
from benchmarks.operators import workloads


@pytest.mark.parametrize("patched", [True, False])
def test_tables_expanded_over_a_large_grid_are_selected_from(patched):
    def model(rows, columns):
        grid = (rows.shape[0], columns.shape[0], -1)
        a, b = rows[:, None].expand(grid), (columns * 2)[None].expand(grid)
        return torch.cat([a, b, a], -1), torch.cat([a, (rows + 1)[:, None].expand(grid)], 2)

    samples = [(rand(m, 40), rand(n, 24)) for m, n in ((200, 150), (2, 7))]
    samples[1][0][0, :2] = torch.tensor([torch.inf, torch.nan])
    trt_patches.apply(skip=() if patched else "grid_tables")
    check(model, samples, [{0: dim("m", 2, 256)}, {0: dim("n", 2, 256)}])
    assert len(seen.of_kind("SCATTER")) == 2 * patched


@pytest.mark.gpu
def test_stock_is_slow_on_tables_expanded_over_a_grid():
    [rotary] = [w for w in workloads() if w.group == "ops" and "rotary" in w.name]
    stock, patched = running.rows([dataclasses.replace(rotary, contenders=("stock", "patched"))], 2)
    assert patched["correct"]
    assert not stock["correct"] or stock["kernel_us"] > 1.3 * patched["kernel_us"]


def test_a_scalar_that_is_expanded_beside_a_batch():
    def model(x, step):
        return torch.cat([x, step.expand(x.shape[0], 1)], -1)

    check(model, [(rand(n, 4), rand()) for n in (16, 3)], [{0: dim()}, None])
