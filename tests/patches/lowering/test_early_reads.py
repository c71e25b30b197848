import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import GPU, as_module, check, compile_model, is_applied, on_device, rand
from torch import nn

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("early_reads"), reason="not needed here")


class Block(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.wide, self.also_wide = nn.Conv2d(64, 256, 1), nn.Conv2d(64, 256, 1)
        self.same, self.narrow = nn.Conv2d(256, 256, 1), nn.Conv2d(256, 64, 1)
        self.norm, self.last = nn.BatchNorm2d(256), nn.Conv2d(256, 8, 1)
        self.combine = combine
        nn.init.uniform_(self.norm.weight, 0.5, 2)

    def forward(self, x):
        return self.last(self.combine(self, x, self.norm(self.wide(x))).relu())


RACING = {
    "a shortcut": lambda m, x, y: m.also_wide(x.relu()) + y,
    "its own input": lambda m, x, y: m.same(y) + y,
    "behind SiLU": lambda m, x, y: F.silu(m.same(z := F.silu(y))) + z,
}
SAMPLE = (rand(3, 64, 24, 32),)


@pytest.mark.parametrize("kind", RACING)
def test_a_kernel_stands_between_the_two(kind):
    compiled = check(Block(RACING[kind]), [SAMPLE], atol=0.01, disable_tf32=False)
    assert GPU or any("Sele" in name for name in plans.kernels(compiled))


def test_a_residual_from_further_back_stays_in_the_epilogue():
    compiled = compile_model(Block(lambda m, x, y: m.also_wide(m.narrow(y).relu()) + y), SAMPLE)
    assert "early_reads" not in compiled.meta["trt_patches"]["changed_by"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", RACING)
def test_every_call_is_right(kind):
    trt_patches.apply(skip=["cuda_graphs", "self_check"])
    model, [x] = as_module(Block(RACING[kind])), on_device(SAMPLE)
    compiled = compile_model(model, SAMPLE, disable_tf32=False, max_aux_streams=0)
    results = torch.stack([compiled(x) for _ in range(200)])
    torch.testing.assert_close(results, model(x).expand_as(results), atol=0.01, rtol=0)
