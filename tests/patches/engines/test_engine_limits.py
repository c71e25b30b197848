import pytest
import torch
from support.harness import DEVICE, GPU, check, compile_model, rand, seen, upstream


@pytest.mark.parametrize("dtype", [torch.float64, torch.int16], ids=str)
def test_a_type_that_no_engine_holds(dtype):
    check(
        lambda x: ((x * 2).to(dtype) + 1).float() * 3,
        [(rand(4).round(),)],
        pytorch=["_to_copy", "add"],
    )


def test_truncate_double_keeps_it_in_the_engine():
    check(lambda x: (x.double() + 1).float(), [(rand(4).round(),)], truncate_double=True)


def test_a_cast_to_int8():
    left = [] if upstream.tensorrt_at_least("11.2") else ["_to_copy", "permute"]
    check(lambda x: (x * 9).to(torch.int8).T, [(rand(4, 8),)], pytorch=left)


def test_nine_axes():
    def model(x):
        return (x + 1).view([2] * 9).flip(8).reshape(4, -1) * 2

    compiled, x = compile_model(model, (rand(512),)), rand(512).to(DEVICE)
    assert torch.equal(compiled(x), model(x))
    assert len(seen.of_kind("ELEMENTWISE")) == 2


@pytest.mark.skipif(GPU, reason="PyTorch multiplies matrices of integers only on the CPU")
def test_matrix_products_of_integers():
    def model(x):
        return x.bmm(x) + 1, x[0].int().mv(x[0, 0].int())

    check(model, [(rand(2, 3, 3, dtype=torch.int64) % 9999,)], pytorch=["bmm", "mv"])
