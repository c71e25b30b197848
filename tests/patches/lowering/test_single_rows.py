import time

import pytest
import torch
from support.harness import as_module, check, compile_model, dim, on_device, rand
from torch import nn

from trt_patches.patching import compilation

ROWS = ({0: dim("rows", 1, 64)},)


def perceptron():
    return nn.Sequential(nn.Linear(32, 72), nn.Tanh(), nn.Linear(72, 8))


def test_a_range_from_one_is_one_engine():
    check(perceptron(), [(rand(n, 32),) for n in (8, 1, 5)], ROWS, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_larger_batches_after_the_kernels_for_one_row_are_ready(dtype):
    model = as_module(perceptron().to(dtype))
    with compilation.during(unchecked="the first call must have one row"):
        compiled = compile_model(model, [rand(8, 32, dtype=dtype)], ROWS, disable_tf32=False)
    for rows in (1, 1, 1, 5, 5, 5, 40, 40, 40):
        [x] = on_device([rand(rows, 32, dtype=dtype)])
        torch.testing.assert_close(compiled(x), model(x), atol=1e-2, rtol=0)
        time.sleep(0.5)
