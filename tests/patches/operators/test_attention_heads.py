import pytest
import torch.nn.functional as F
from support.harness import check, dim, rand


@pytest.mark.parametrize("inferred", ["query", "key"])
def test_heads_written_as_minus_one(inferred):
    def model(ids, x):
        counts = (-1, 2) if inferred == "query" else (2, -1)
        query, key = (x.view(*ids.shape, heads, 32).transpose(1, 2) for heads in counts)
        return F.scaled_dot_product_attention(query, key, key, is_causal=True)

    samples = [(rand(*sizes), rand(*sizes, 64).half()) for sizes in ((2, 7), (5, 3))]
    check(model, samples, [{0: dim("b"), 1: dim()}] * 2, atol=0.01)
