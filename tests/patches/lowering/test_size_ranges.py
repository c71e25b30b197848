import pytest
import torch
from support.harness import check, rand


@pytest.mark.parametrize("step", [1, 3])
@pytest.mark.parametrize("example", [4, 9])
def test_slice_assignment_takes_every_exported_size(step, example):
    def model(x):
        y = x * 2
        y[:, 1::step] = 7
        y[1:].mul_(x[:-1])
        x[:, :-1:step].zero_()
        return y

    samples = [(rand(*size),) for size in ((3, example), (2, 2), (5, 3), (2, 16))]
    check(model, samples, [dict.fromkeys((0, 1), torch.export.Dim.AUTO(max=16))])
