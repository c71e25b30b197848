import pytest
import torch
import torch.nn.functional as F
from support.harness import as_module, check, compile_model, dim, is_applied, on_device, rand
from torch import nn

import trt_patches

pytestmark = [
    pytest.mark.skipif(not is_applied("float32_products"), reason="not needed here"),
    pytest.mark.usefixtures("hopper"),
]
NEAR = 5e-5
MODELS = {
    "linear": (lambda: nn.Linear(64, 64), (4, 16, 64)),
    "two activations": (lambda: lambda x: x @ x.mT / 16, (4, 32, 64)),
    "convolution": (lambda: nn.Conv2d(16, 16, 3), (4, 16, 8, 8)),
    "in groups": (lambda: nn.Conv2d(32, 32, 3, groups=2), (4, 32, 8, 8)),
    "padded first": (
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(16, 16, 3)),
        (4, 16, 8, 8),
    ),
    "transposed": (lambda: nn.ConvTranspose2d(32, 16, 2, 2, groups=2), (4, 32, 8, 8)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample(3)
def test_it_has_the_digits_of_float32(name):
    make, shape = MODELS[name]
    check(make(), [(rand(*shape),), (rand(2, *shape[1:]),)], [{0: dim(high=8)}], atol=NEAR)


def test_it_has_not_without_the_patch():
    trt_patches.apply(skip="float32_products")
    model, given = as_module(nn.Linear(64, 64)), on_device([rand(4, 16, 64)])
    assert (compile_model(model, given)(*given) - model(*given)).abs().max() > 4 * NEAR


def test_an_infinity_stays_one():
    x, weight = rand(16, 32), rand(16, 32).abs().bfloat16().float()
    x[3, 5] = torch.inf
    check(F.linear, [(x, weight)], atol=4 * NEAR)


def test_nothing_changes_unless_it_is_asked_for():
    compiled = compile_model(nn.Linear(64, 64), [rand(4, 64)], disable_tf32=False)
    assert "float32_products" not in compiled.meta["trt_patches"]["changed_by"]
