import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    check,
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
