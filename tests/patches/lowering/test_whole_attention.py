import pytest
import torch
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.sample(3)
def test_attention_to_a_longer_memory_is_one_engine(dtype, queries):
    """On a GPU, PyTorch's kernel for it would refuse a bias with these strides."""

    def sample(length):
        parts = rand(2, 4, queries, 16), rand(2, 2, length, 16), rand(2, 1, queries, length)
        return [part.to(dtype) for part in parts]

    def model(q, memory, bias):
        return F.scaled_dot_product_attention(q, memory, memory * 2, bias, enable_gqa=True)

    length = dim("length", 2, 32)
    limit = None if dtype == torch.float32 else 0.05
    check(model, [sample(9), sample(18)], [None, {2: length}, {3: length}], atol=limit)
