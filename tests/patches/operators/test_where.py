import pytest
import torch
from support.harness import check, dim, rand


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.bool], ids=str)
def test_masked_fill_and_where_keep_their_type(dtype):
    value = {torch.int64: 2**62, torch.bfloat16: 0.375, torch.bool: True}[dtype]

    def model(x, mask):
        return x.masked_fill(mask, value), torch.where(mask, x, x.flip(1)), x.where(mask, mask)

    samples = [(rand(n, 3, dtype=dtype), rand(n, 3, dtype=torch.bool)) for n in (5, 9)]
    check(model, samples, [{0: dim()}] * 2)
