import math

import pytest
import torch
from support.harness import check, rand, seen
from support.samples import FLOATS


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_nan_stays(dtype):
    def model(a, b):
        both = a + b
        pointwise = a.maximum(b), a.minimum(b), a.clamp(-1, 2), a.clamp(b, b + 1), a.sign()
        return (
            *pointwise,
            torch.nn.functional.hardsigmoid(a),
            both[1:, 1:].amax(1),
            both[1:].amin(0, keepdim=True),
            a.max(),
            b[1:].min(),
        )

    values = torch.tensor([math.nan, math.inf, -math.inf, 0, 1, -3], dtype=dtype)
    check(model, [(values[:, None], values)], ours="maximum clamp amax sign")


@pytest.mark.parametrize(
    "activation", [torch.nn.ReLU6(), torch.nn.Hardswish(), torch.nn.Hardsigmoid()], ids=str
)
def test_an_activation_stays_in_its_convolutions_kernel(activation):
    block = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8), activation)
    check(block.half(), [(rand(2, 8, 4, 4).half(),)])
    assert not seen.of_kind("SELECT")
