import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import DEVICE, GPU, check, compile_model, is_applied, loose, rand
from torch import nn

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("half_activations"), reason="not needed here")

# Each with inputs at which its formula cancels.
CANCELLING = {
    "gelu": (F.gelu, -3.5, -2.5),
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), -3.5, -2.5),
    "elu": (F.elu, -0.01, -0.001),
    "selu": (F.selu, -0.01, -0.001),
}


@pytest.mark.parametrize("kind", CANCELLING)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.sample(4)
def test_small_results_keep_their_digits(kind, dtype):
    function, low, high = CANCELLING[kind]
    x = torch.linspace(low, high, 256, device=DEVICE).to(dtype).view(4, 64)
    compiled = compile_model(function, (x,))
    assert "half_activations" in compiled.meta["trt_patches"]["changed_by"]
    torch.testing.assert_close(compiled(x), function(x), rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.skipif(GPU, reason="there the values tell")
def test_tensorrt_rounds_before_it_adds_one_otherwise():
    def rounds():
        compiled = compile_model(F.gelu, (rand(4, 64).half(),))
        return any("ErfCastAdd" in name for name in plans.kernels(compiled))

    assert not rounds()
    trt_patches.apply(skip="half_activations")
    assert rounds()


@pytest.mark.parametrize("dynamic", [None, [{0: loose()}]], ids=["static", "dynamic"])
@pytest.mark.parametrize("width", [8, 64], ids=["short sums", "long sums"])
@pytest.mark.sample(1)
def test_between_a_convolution_and_a_norm(width, dynamic):
    """A convolution's kernel is wrong if it ends in a cast to fp16 and another straight back."""
    layers = nn.Conv2d(width, 8, 3), nn.GELU(), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1), nn.ELU()
    model = nn.Sequential(*layers, nn.GroupNorm(2, 8)).half()
    compiled = check(model, [(rand(4, width, 8, 8).half(),)], dynamic)
    assert "half_activations" in compiled.meta["trt_patches"]["changed_by"]
