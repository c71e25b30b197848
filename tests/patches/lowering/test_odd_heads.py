import pytest
import torch
from support.harness import check, loose, rand


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [9, 12, 33])
@pytest.mark.sample(2)
def test_masked_attention_by_hand_is_one_engine(dtype, width):
    def model(q, k, v, is_seen):
        scores = (q @ k.mT * 0.25).masked_fill(~is_seen[:, None, None], -torch.inf)
        return scores.softmax(-1) @ v

    def sample(length):
        is_seen = torch.arange(length) < torch.tensor([[length], [3]])
        return *(rand(2, 4, length, width).to(dtype) for _ in "qkv"), is_seen

    check(model, [sample(12), sample(7)], [*[{2: loose()}] * 3, {1: loose()}])
