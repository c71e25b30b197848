import pytest
import torch
import torch.nn.functional as F
from support.harness import RELEASE, check, is_applied, loose, rand

pytestmark = [
    pytest.mark.skipif(not is_applied("hidden_rows"), reason="not needed here"),
    pytest.mark.usefixtures(*["gpu_attention"] * (RELEASE == "2.11")),  # later ones keep it whole
]
TF32 = 1e-2


def padded(length, additive):
    """On the left, so that the first queries see nothing."""
    mask = torch.ones(length, length, dtype=torch.bool).tril() & (torch.arange(length) > 1)
    return torch.where(mask, rand(length), -torch.inf) if additive else mask


def twice(x, mask):
    for _ in range(2):
        x = F.scaled_dot_product_attention(x, x, x, mask) + x
    return x


@pytest.mark.parametrize("additive", [False, True])
def test_dynamic_lengths(additive):
    samples = [(rand(2, 4, n, 16) / 2, padded(n, additive)) for n in (8, 3)]
    check(twice, samples, [{2: loose()}, {0: loose(), 1: loose()}], atol=TF32)


def test_a_constant_mask():
    check(lambda x: twice(x, padded(8, False).to(x.device)), [(rand(2, 4, 8, 16) / 2,)], atol=TF32)


@pytest.mark.usefixtures("gpu_attention")
def test_under_torch_compile():
    check(twice, [(rand(2, 4, 8, 16) / 2, padded(8, False))], frontend="torch.compile", atol=TF32)


@pytest.mark.skipif(RELEASE == "2.11", reason="it has no such option")
@pytest.mark.parametrize("additive", [False, True])
def test_when_attention_is_decomposed(additive):
    check(twice, [(rand(2, 2, 8, 16), padded(8, additive))], atol=TF32, decompose_attention=True)
