import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand


@pytest.mark.usefixtures("gpu_attention")
def test_masked_float32_attention_takes_another_length():
    def model(q):
        mask = torch.arange(q.shape[2], device=q.device)[None, None, None] % 3 == 0
        return F.scaled_dot_product_attention(q, q, q, mask)

    samples = [(rand(2, 2, n, 32),) for n in (16, 24)]
    check(model, samples, [{2: 8 * dim("n", 2, 4)}], atol=0.02)
