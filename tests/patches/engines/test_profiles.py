import math

import pytest
import torch
from support.harness import DEVICE, check, compile_model, dim, loose, on_device, rand, seen

DERIVED = {
    "product": lambda x: x.flatten(),
    "difference": lambda x: x[:, 1:].flatten(),
    "quotient": lambda x: x[:, ::2].flatten(),
}


@pytest.mark.parametrize("name", DERIVED)
def test_an_inner_engine_takes_all_that_the_inputs_produce(name):
    samples = [(torch.full(shape, 0.5),) for shape in ((3, 7), (1, 4), (8, 16))]
    sizes = [{0: dim("batch", 1, 8), 1: loose(4, 16)}]
    check(
        lambda x: DERIVED[name](x * 2).logcumsumexp(0) + 1, samples, sizes, pytorch=["logcumsumexp"]
    )


def test_torch_compile_widens_a_few_times():
    compiled = compile_model(lambda x: x * 2, (), frontend="torch.compile", dynamic=True)
    for rows in (3, 4096, 4097, 9000, 16384, 70_000, 5, 5000):
        x = rand(rows).to(DEVICE)
        assert torch.equal(compiled(x), x * 2)
    assert len(seen.settings) == 3


def test_an_int_argument_under_torch_compile_may_fall_below_one():
    compiled = compile_model(
        lambda x, n: x * abs(n) + n, (), frontend="torch.compile", dynamic=True
    )
    x = torch.arange(3, device=DEVICE)
    for n in (5, 0, 7, -3, -9, 2):
        assert torch.equal(compiled(x, n), x * abs(n) + n)
    assert len(seen.settings) <= 3


def test_an_example_above_the_guessed_ceiling():
    check(lambda x: x * 2, [(rand(n),) for n in (70_000, 3)], [{0: torch.export.Dim.DYNAMIC}])


def test_several_sizes_with_no_bound_share_the_room_under_torch_compile():
    """At 4096 each, the scores would have 2**36 elements."""

    def model(x):
        return (x @ x.transpose(1, 2)).softmax(2) @ x

    samples = [(torch.randn(*sizes, 8),) for sizes in ((3, 5), (40, 70), (2, 3000))]
    compiled = check(model, samples[:2], True, frontend="torch.compile", atol=1e-2)
    assert len(seen.settings) == 1
    torch.testing.assert_close(
        compiled(*on_device(samples[2])).cpu(), model(*samples[2]), atol=0.05, rtol=0
    )
    assert len(seen.settings) == 2


def test_bounds_that_the_user_has_marked_are_kept():
    x = torch.randn(3, 5, device=DEVICE)
    for axis in (0, 1):
        torch._dynamo.mark_dynamic(x, axis, min=2, max=8192)
    compiled = compile_model(torch.sin, [x], True, frontend="torch.compile")
    torch.testing.assert_close(compiled(x), x.sin())


def test_a_number_from_pytorch_can_be_zero():
    samples = [(rand(n, 4),) for n in (8, 1, 20)]
    check(lambda x: x[: round(x.shape[0] * 0.5) + 1] * 2, samples, [{0: loose(1, 20)}])


def test_a_number_from_pytorch_can_be_negative():
    def model(x):
        n = x.shape[0]
        return x * math.ceil(-n / 3), x * math.floor(n / 2 - 3), x * -(n % 4)

    check(model, [(rand(n, 4),) for n in (8, 3, 20)], [{0: loose(3, 20)}])
