import pytest
import torch
from support.harness import check, dim, rand


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
def test_types(dtype):
    x = rand(3, 11, dtype=dtype)
    check(lambda x: (x.cumprod(0), x.cumprod(-1)), [(x,)], ours="cumprod")


def test_a_dynamic_length_with_a_zero_and_an_infinity():
    samples = [(rand(n, 3).sign() * 2,) for n in (5, 1, 33)]
    samples[2][0][7, 0], samples[2][0][9, 1] = 0, torch.inf
    check(lambda x: x.cumprod(0), samples, [{0: dim("n", 1, 33)}], ours="cumprod", atol=0)


def test_a_scalar():
    check(lambda x: x.sum().cumprod(0) + x, [(rand(1),)])


def test_a_stretch_that_overflows_where_no_running_product_does():
    x = torch.full((2, 12), 2.0**30)
    x[0, 0], x[1, :4] = 0, 2.0**-30
    check(lambda x: x.cumprod(1), [(x,)], ours="cumprod", atol=0)


def test_a_long_product_runs_in_pytorch():
    check(lambda x: x.sign().cumprod(0), [(rand(500),)], pytorch=["cumprod"])
