import pytest
import torch
from support.harness import check, dim, is_applied, rand
from torch import nn

from trt_patches.patching import compilation


@pytest.mark.skipif(not is_applied("stem"), reason="the patch is for TensorRT-RTX on Hopper")
def test_a_stem_with_its_batch_norm():
    model = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU()).half()
    samples = [(rand(n, 3, 30, 33, dtype=torch.float16),) for n in (2, 1, 4)]
    with compilation.during(acted=(acted := set())):
        check(model, samples, ({0: dim("batch", 1, 4)},))
    assert "stem" in acted
