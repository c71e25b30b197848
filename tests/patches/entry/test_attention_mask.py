import pytest
import torch
import torch.nn.functional as F
from support.harness import RELEASE, check, compile_model, rand, seen, upstream


@pytest.mark.usefixtures("gpu_attention")
def test_a_padding_mask_is_not_taken_for_a_causal_one():
    mask = (torch.arange(16) < torch.tensor([[16], [9]]))[:, None, None]
    check(
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
        [(rand(2, 4, 16, 32), mask)],
        frontend="torch.compile",
        atol=0.02,
    )
    assert seen.settings[0].attn_bias_is_causal == (
        "proven" if upstream.at_least("2.15") else False
    ), RELEASE


def test_an_explicit_attn_bias_is_causal_wins():
    compile_model(lambda x: x * 2, (rand(4),), attn_bias_is_causal=True)
    assert seen.settings[0].attn_bias_is_causal is True
