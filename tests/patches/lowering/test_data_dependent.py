import torch
from support.harness import check, rand


def test_data_dependent_rows_with_another_count():
    def model(x, scores):
        y = x * 2
        rows = torch.where(scores > 0)[0]
        y[rows] = x[rows].relu()
        return y.clone().half()

    samples = [(rand(8, 3), torch.arange(8.0) - n) for n in (3, 6, -1, 9)]
    check(model, samples, pytorch=["nonzero"])
