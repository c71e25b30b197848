import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    check,
    compile_model,
    on_device,
)
from support.samples import FLOATS

EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 2.5, -2.5, 100, 0.3, 0.1])


def test_edges():
    def model(a, b):
        return a.trunc(), F.softplus(a), F.softplus(a, 3, 0.2), a.atan2(b)

    check(model, [(EDGES[:, None], EDGES)], ours="trunc softplus atan2", atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_remainders_and_rounded_quotients(dtype):
    def model(a, b):
        return a % b, a.fmod(b), a // b, a % -3

    a, b = torch.arange(-120, 120) * 0.75, torch.tensor([0.75, -1.5, 7, 49])
    check(model, [(a[:, None].to(dtype), b.to(dtype))], atol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_small_values_keep_their_digits(dtype):
    def model(x):
        return x.log1p(), x.expm1()

    sizes = torch.logspace(-4, -0.1, 80)
    [x] = on_device([torch.cat([sizes, -sizes, EDGES]).to(dtype)])
    limits = {"rtol": max(1e-5, torch.finfo(dtype).eps), "atol": 0, "equal_nan": True}
    torch.testing.assert_close(compile_model(model, (x,))(x), model(x), **limits)
