import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand

MODELS = {
    "remainder": lambda a, b: (a % b, a % 50_000, a % -7, torch.remainder(5, b)),
    "fmod": lambda a, b: (a.fmod(b), a.fmod(100_003)),
    "divisions": lambda a, b: (
        a // b,
        a.div(b, rounding_mode="trunc"),
        a.div(-3, rounding_mode="floor"),
    ),
    "powers": lambda a, b: (a**3, a**0, a ** (b % 70), 3 ** (b % 40)),
    "comparisons": lambda a, b: (
        a > b,
        a == 2**24 + 1,
        a <= b - 1,
        a.clamp(-(2**24) - 1, 2**24 + 1),
        a.maximum(b),
    ),
    "unary": lambda a, b: (a.abs(), -a, a.sign(), a.floor(), a.round(), a.relu(), a.isinf()),
    "bits": lambda a, b: (a & b, a | b, a ^ b, ~a, a & 0xFF00, a.logical_xor(b - 3)),
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample(4)
def test_every_pair_of_extremes(name, dtype):
    top = torch.iinfo(dtype).max
    values = torch.tensor([top, -top, top // 3, 2**24 + 1, -50_000, 5, 3, -1, 1], dtype=dtype)
    check(MODELS[name], [(values[:, None], values)])


def test_a_number_beyond_int32():
    check(
        lambda x: (x + 2**35, x * 2**40, x < -(2**62)),
        [(torch.tensor([1, -(2**63), 7]),)],
        ours="add mul lt",
    )


def test_arithmetic_on_booleans():
    samples = [(rand(9, dtype=torch.bool), rand(9, dtype=torch.bool))]
    check(lambda a, b: (a * b, a + b, a > b, a.maximum(b), a * 3, a.eq(True)), samples)


def test_a_size_as_an_operand():
    samples = [(torch.arange(n) - 3,) for n in (5, 9)]
    check(lambda x: (x % x.shape[0], x.clamp(max=x.shape[0] - 4)), samples, [{0: dim()}])


def test_booleans_that_broadcast():
    sample = rand(3, 1, dtype=torch.bool), rand(5, dtype=torch.bool)
    check(lambda a, b: (a & b, a | b, a ^ b), [sample])


def test_padding_with_a_large_number():
    def model(x):
        return F.pad(x + 1, (1, 0), value=2**31 - 1), F.pad(x > 1, (1, 0), value=True)

    check(model, [(torch.arange(4, dtype=torch.int32),)], pytorch=["constant_pad_nd"])
