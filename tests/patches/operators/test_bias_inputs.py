import pytest
import torch
from support.harness import check, rand, seen


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_vector_on_either_side_is_not_repeated(dtype):
    sample = rand(2, 3, 8, dtype=torch.float16), rand(8, dtype=dtype)
    check(lambda x, bias: (x + bias, bias + x.sin()), [sample])
    assert not seen.of_kind("SLICE")


def test_the_bias_of_a_product_is_not_repeated():
    check(torch.addmm, [(rand(8), rand(4, 6), rand(6, 8))], atol=1e-2)
    assert not seen.of_kind("SLICE")


class Attention(torch.nn.Module):
    """As in GPT-2, one product makes the queries, the keys and the values."""

    def __init__(self, affine):
        super().__init__()
        self.affine = affine
        self.weight, self.bias = map(torch.nn.Parameter, (rand(64, 192) / 8, rand(192)))

    def forward(self, x):
        packed = self.affine(self.bias, x.view(-1, 64), self.weight).view(3, 24, 192)
        parts = (part.view(3, 24, 4, 16).transpose(1, 2) for part in packed.split(64, 2))
        return torch.nn.functional.scaled_dot_product_attention(*parts)


@pytest.mark.parametrize("affine", [torch.addmm, lambda bias, x, weight: x @ weight + bias])
def test_a_constant_bias_before_attention(affine):
    check(Attention(affine).half(), [(rand(3, 24, 64).half(),)])
