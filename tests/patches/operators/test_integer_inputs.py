import pytest
import torch
from support.harness import check, dim


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool], ids=str)
def test_floats_of_integers(dtype):
    def model(x):
        return x.sin(), x.sqrt(), x.sigmoid(), x.tanh(), x / (x + 2), x.atan2(x + 1), x**0.5

    check(model, [(torch.arange(n).to(dtype),) for n in (5, 9)], [{0: dim()}], atol=1e-5)
