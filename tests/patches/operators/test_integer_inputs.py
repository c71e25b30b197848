import pytest
import torch
from support.harness import check, dim


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool], ids=str)
def test_floats_of_integers(dtype):
    def model(x):
        return x.sin(), x.sqrt(), x.sigmoid(), x.tanh(), x / (x + 2), x.atan2(x + 1), x**0.5

    check(model, [(torch.arange(n).to(dtype),) for n in (5, 9)], [{0: dim()}], atol=1e-5)


def test_floats_with_an_integer_beyond_int32():
    def model(x, ids):
        return x / 2**31, 2**33 - x, x > 2**32, ids / 2**32, torch.full_like(x, -(2**40))

    samples = [(torch.randn(n) * 1e10, torch.arange(n) * 2**30) for n in (5, 9)]
    check(model, samples, [{0: dim()}] * 2)
