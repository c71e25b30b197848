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
