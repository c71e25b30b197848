import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import GPU, check, compile_model, is_applied, loose, rand
from torch import nn

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("bfloat16_epilogues"), reason="not needed here")


class Block(nn.Module):
    def __init__(self, activation, dtype=torch.bfloat16):
        super().__init__()
        self.mix, self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 128), nn.Linear(128, 64)
        self.activation = activation
        self.to(dtype)

    def forward(self, x):
        return self.down(self.activation(self.up(self.mix(x))))


def tokens(dtype=torch.bfloat16):
    return [(rand(n, 17, 64).to(dtype),) for n in (3, 2)]


def widens_in_a_product(compiled):
    return any("Cast" in name for name in plans.epilogues(compiled))


WIDENING = {
    "gelu": F.gelu,
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "the model's own casts": lambda x: (x.float().erf() * x).to(x.dtype),
}


@pytest.mark.parametrize("kind", WIDENING)
def test_the_activation_has_a_kernel_of_its_own(kind):
    model, batch = Block(WIDENING[kind]), [{0: loose()}]
    assert not widens_in_a_product(check(model, tokens(), batch, atol=0.05))
    if not GPU:  # there the values tell
        trt_patches.apply(skip="bfloat16_epilogues")
        assert widens_in_a_product(compile_model(model, tokens()[0], batch))


def normalized(x):
    wide = x.float()
    return (wide * wide.pow(2).mean(-1, True).rsqrt()).to(x.dtype)


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [(F.silu, torch.bfloat16), (normalized, torch.bfloat16), (F.gelu, torch.float16)],
)
def test_other_epilogues_stay(activation, dtype):
    compiled = compile_model(Block(activation, dtype), tokens(dtype)[0])
    assert "bfloat16_epilogues" not in compiled.meta["trt_patches"]["changed_by"]
