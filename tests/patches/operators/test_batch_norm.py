import pytest
import torch.nn.functional as F
from support.harness import check, dim, rand
from torch import nn


@pytest.mark.parametrize("affine", [False, True])
def test_dynamic_channels(affine):
    def model(x, weight, mean):
        return F.batch_norm(x, mean, mean.abs() + 1, *[weight if affine else None] * 2)

    samples, n = [(rand(2, n, 3, 4), rand(n), rand(n)) for n in (5, 9)], dim()
    check(model, samples, [{1: n}, {0: n}, {0: n}], atol=1e-5)


def test_a_dynamic_batch_and_length():
    norm = nn.BatchNorm1d(4)
    norm.running_mean.normal_()
    samples = [(rand(b, 4, n),) for b, n in ((2, 7), (5, 3))]
    check(norm, samples, [{0: dim("b"), 2: dim()}], atol=1e-5)
