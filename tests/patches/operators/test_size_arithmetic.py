import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, check, loose, rand

SIZES = [{0: loose(8)}]


def samples():
    return [(rand(n, 4) * 3,) for n in (10, 17, 30)]


def test_floats_made_from_a_size():
    def model(x):
        n = x.shape[0]
        filled = torch.full((n, 1), n / 3, device=DEVICE)
        return x * (n / 3), x * n**-0.5, x - (0.5 - n), x.clamp(max=n / 30), x > 7 / n, filled

    compiled = check(model, samples(), SIZES, atol=1e-5)
    assert len(list(compiled.children())) == 1


def test_integers_follow_pythons_rules():
    def model(x):
        n = x.shape[0]
        return x * ((5 - n) % 3), x * (n % (3 - n)), F.pad(x, (0, 0, 0, -n % 4)), x.long() + n**7

    check(model, samples(), SIZES)


@pytest.mark.parametrize(
    "length",
    [lambda n: math.ceil(n / 3), lambda n: round(n / 3), lambda n: torch.sym_int(n * 0.1 * 7)],
    ids=["ceil", "round", "int"],
)
def test_a_float_that_decides_a_size(length):
    check(lambda x: x[: length(x.shape[0])] + 1, samples(), SIZES)


def test_a_resize_by_a_fraction():
    def model(x):
        return F.interpolate(x.t()[None], scale_factor=0.7, recompute_scale_factor=True)

    check(model, samples(), SIZES)


def test_a_float_from_pytorch_enters_the_engine():
    check(lambda x: x / torch.sym_sqrt(x.shape[0]) + x.shape[0] % 2.5, samples(), SIZES)


def test_a_comparison_of_sizes():
    check(lambda x: x * (x.shape[0] > 12) + 1, samples(), SIZES, pytorch=["mul"])


def test_booleans_filled_with_a_number():
    def model(x):
        return torch.full_like(x > 0, -1) & (x > 1), torch.full_like(x > 0, 0) | (x > 1)

    check(model, samples(), SIZES, ours="full")


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.full_like(x, -3, dtype=torch.int32) // 4,
        lambda x: torch.full_like(x, 3, dtype=torch.int32) % -4,
        lambda x: torch.full_like(x, 2**40 + 1, dtype=torch.int64),
        lambda x: torch.full_like(x, -3, dtype=torch.uint8) + x,
    ],
    ids=["divided", "remainder", "beyond int32", "bytes"],
)
def test_a_dynamic_shape_filled_with_an_integer(model):
    check(model, samples(), SIZES)


def test_a_float_that_meets_float64_has_all_its_digits():
    def model(x):
        return x + 1, x.double() * (x.shape[0] / 3)

    check(model, samples(), SIZES, pytorch=["_to_copy", "mul"])


def test_comparisons_of_sizes_that_are_returned_or_negated():
    def model(x):
        n = x.shape[0]
        is_whole = n % 5 == 0
        return x * is_whole + 1, x * torch.sym_not(n > 20), is_whole, n > 12

    compiled = check(model, samples(), SIZES, pytorch=["mul"])
    assert [type(truth) for truth in compiled(rand(9, 4).to(DEVICE))[2:]] == [bool, bool]


def test_an_activation_whose_parameter_is_computed():
    def model(x):
        n = x.shape[0]
        return F.leaky_relu(x + 1, 1 / n), F.elu(x, 1 / n), F.softplus(x, n)

    check(model, samples(), SIZES, pytorch=["leaky_relu", "elu", "softplus"])
