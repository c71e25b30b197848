import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import as_module, check, compile_model, on_device, rand, seen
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


@pytest.mark.parametrize("p", [0, 1, 2, 3, math.inf])
def test_distances_to_vectors_with_a_nan(p):
    def model(x):
        return torch.cdist(x * 2, x, p), F.pdist(x * 2, p)

    x = rand(4, 3)
    x[0], x[1, 1] = math.nan, math.nan
    left = ["_cdist_forward", "_pdist_forward"] if p in (0, math.inf) else []
    check(model, [(x,)], frontend="top", pytorch=left, atol=1e-5)


@pytest.mark.parametrize(
    "activation", [torch.nn.ReLU6(), torch.nn.Hardswish(), torch.nn.Hardsigmoid()], ids=str
)
def test_an_activation_stays_in_its_convolutions_kernel(activation):
    block = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 1), torch.nn.BatchNorm2d(8), activation)
    check(block.half(), [(rand(2, 8, 4, 4).half(),)])
    assert not seen.of_kind("SELECT")


AFTER_A_CONVOLUTION = {
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "clamp": lambda y: y.clamp(max=0.5),
    "max pooling": lambda y: F.max_pool2d(y, 3, 2, 1),
    "max pooling after a ReLU": lambda y: F.max_pool2d(y.relu(), 2),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
@pytest.mark.sample(6)
def test_a_nan_stays_after_a_convolution(name, dtype):
    def model(x, weight):
        return F.conv2d(AFTER_A_CONVOLUTION[name](F.conv2d(x, weight)), weight)

    x, weight = rand(2, 16, 8, 8, dtype=dtype), rand(16, 16, 1, 1, dtype=dtype) / 4
    x[0, 3, 2, 2] = math.nan
    given = on_device((x, weight))
    got, want = compile_model(model, given, disable_tf32=False)(*given), as_module(model)(*given)
    assert 0 < want.isnan().sum() < want.numel() / 4
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02, equal_nan=True)
    assert not seen.of_kind("SELECT") or "pooling" in name, "it would split the kernel"
