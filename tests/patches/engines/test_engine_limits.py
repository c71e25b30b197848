import pytest
import torch
from support.harness import DEVICE, check, compile_model, rand, seen, upstream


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
    left = [] if upstream.tensorrt_at_least("11.2") else ["_to_copy"]
    check(lambda x: (x * 9).to(torch.int8), [(rand(4, 8),)], pytorch=left)


def test_nine_axes():
    def model(x):
        return (x + 1).view([2] * 9).flip(8).reshape(4, -1) * 2

    compiled, x = compile_model(model, (rand(512),)), rand(512).to(DEVICE)
    assert torch.equal(compiled(x), model(x))
    assert len(seen.of_kind("ELEMENTWISE")) == 2
