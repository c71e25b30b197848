import pytest
import torch
import torch.nn.functional as F
from support.harness import GPU, check, compile_model, is_applied, loose, rand
from support.plans import drops_a_bias
from torch import nn

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("gated_bias"), reason="not needed here")


class Block(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(64, 64).half() for _ in range(3))
        self.combine = combine
        nn.init.normal_(self.gate.bias)

    def forward(self, x):
        return self.down(self.combine(self.gate(x), self.up(x)))


KINDS = {
    "GEGLU": lambda gate, up: F.gelu(gate) * up,
    "GEGLU by tanh": lambda gate, up: up * F.gelu(gate, approximate="tanh"),
    "ReGLU": lambda gate, up: gate.relu() * up,
    "squared ReLU": lambda gate, up: gate.relu().square(),
    "scaled ReLU": lambda gate, up: gate.relu() * 2,
}
SAMPLES = [(rand(n, 12, 64).half(),) for n in (3, 1)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dynamic", [None, ({0: loose(1, 4)},)], ids=["static", "dynamic"])
@pytest.mark.sample(5)
def test_the_bias_is_added(kind, dynamic):
    assert not drops_a_bias(check(Block(KINDS[kind]), SAMPLES[: 1 + bool(dynamic)], dynamic))


@pytest.mark.parametrize("reader", [lambda y: y.topk(2)[0], lambda y: F.softplus(y, 2)])
def test_a_converter_that_multiplies(reader):
    class Reads(nn.Linear):
        def forward(self, x):
            return reader(F.gelu(super().forward(x)))

    assert not drops_a_bias(check(Reads(64, 64), [(rand(12, 64),)], atol=1e-5))


def test_under_torch_compile():
    check(Block(KINDS["GEGLU"]), SAMPLES[:1], frontend="torch.compile")


@pytest.mark.skipif(GPU, reason="there `check` shows the wrong values")
def test_tensorrt_drops_it_otherwise():
    trt_patches.apply(skip="gated_bias")
    assert drops_a_bias(compile_model(Block(KINDS["scaled ReLU"]), SAMPLES[0]))


def test_other_activations_keep_their_fusions():
    compiled = check(Block(lambda gate, up: F.silu(gate) * up + torch.relu(up)), SAMPLES[:1])
    assert "gated_bias" not in compiled.meta["trt_patches"]["changed_by"]
