import pytest
import torch
from support.harness import check, rand, seen


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_vector_on_either_side_is_not_repeated(dtype):
    sample = rand(2, 3, 8, dtype=torch.float16), rand(8, dtype=dtype)
    check(lambda x, bias: (x + bias, bias + x.sin()), [sample])
    assert not seen.of_kind("SLICE")
