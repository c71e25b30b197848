import pytest
import torch.nn.functional as F
from support.harness import GPU, RELEASE, check, compile_model, dim, rand, seen

import trt_patches


@pytest.mark.parametrize("masked", [False, True])
def test_half_precision_attention_converts_whole(masked):
    def model(x):
        heads = x.transpose(1, 2)
        mask = (x[:, None, :, :1, 0] < 99).expand(-1, 1, 17, 17) if masked else None  # as in ViT
        return F.scaled_dot_product_attention(heads, heads, heads, mask, scale=0.2)

    samples = [(rand(n, 17, 4, 32).half(),) for n in (2, 1, 8)]
    check(model, samples, [{0: dim("batch", 1, 8)}], atol=0.01)
    if not GPU:
        with trt_patches.disabled():
            seen.clear()
            compile_model(model, samples[0])
        assert bool(seen.of_kind("ATTENTION_OUTPUT")) == (RELEASE != "2.11")
