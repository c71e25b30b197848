import pytest
import torch
from support import plans
from support.harness import check, dim, rand, seen
from torch import nn


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_range_of_batches_is_one_product(dtype):
    samples = [(rand(n, 3, 35, 48, dtype=dtype),) for n in (2, 1, 5)]
    check(nn.Conv2d(3, 8, 16, 16).to(dtype), samples, ({0: dim("batch", 1, 8)},))
    assert not seen.of_kind("CONVOLUTION")


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(3, 4, 4, 2), nn.Conv2d(3, 4, 4, 4, 1), nn.Conv2d(3, 3, 4, 4, groups=3)],
    ids=["overlapping", "padded", "grouped"],
)
def test_other_convolutions_stay(layer):
    check(layer, [(rand(2, 3, 8, 8),)])
    assert seen.of_kind("CONVOLUTION")


class ChannelsLast(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).permute(0, 2, 3, 1).softmax(-1)


def test_channels_that_the_model_moves_last_are_never_transposed():
    samples = [(rand(n, 3, 32, 48).half(),) for n in (2, 1, 5)]
    compiled = check(ChannelsLast(3, 16, 4, 4).half(), samples, ({0: dim("batch", 1, 8)},))
    assert not [name for name in plans.kernels(compiled)[1:] if "Tran" in name]
