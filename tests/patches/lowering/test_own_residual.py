import pytest
import torch
from support.harness import GPU, check, compile_model, dim, is_applied, rand
from support.plans import binds_an_operand_twice
from torch import nn

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("own_residual"), reason="not needed here")


class Block(nn.Module):
    def __init__(self, combine, groups=1):
        super().__init__()
        self.first, self.last = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.own, self.norm = nn.Conv2d(16, 16, 3, padding=1, groups=groups), nn.BatchNorm2d(16)
        self.combine = combine
        nn.init.uniform_(self.norm.weight, 0.5, 2)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(self.combine(x, self.norm(self.own(x))))


KINDS = {
    "a residual": lambda: Block(lambda x, y: (x + y).relu()),
    "a depthwise residual": lambda: Block(lambda x, y: (x + y).relu(), groups=16),
    "a gate": lambda: Block(lambda x, y: x * y),
}
SAMPLES, BATCH = [(rand(n, 16, 8, 8),) for n in (4, 2)], [{0: dim(high=8)}]


@pytest.mark.parametrize("kind", KINDS)
def test_the_epilogue_has_a_copy(kind):
    assert not binds_an_operand_twice(
        check(KINDS[kind](), SAMPLES, BATCH, atol=0.01, disable_tf32=False)
    )


@pytest.mark.skipif(GPU, reason="there `check` shows the wrong values")
def test_tensorrt_binds_it_twice_otherwise():
    trt_patches.apply(skip=["own_residual", "early_reads"])
    assert binds_an_operand_twice(compile_model(KINDS["a residual"](), SAMPLES[0], BATCH))


def test_static_sizes_and_other_residuals_keep_their_one_kernel():
    static = compile_model(KINDS["a residual"](), SAMPLES[0])
    other = compile_model(Block(lambda x, y: y + torch.ones_like(y)), SAMPLES[0], BATCH)
    for compiled in (static, other):
        assert "own_residual" not in compiled.meta["trt_patches"]["changed_by"]
