import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, loose, rand, seen
from torch import nn

from trt_patches import upstream


def test_a_dynamic_kernel_runs_in_pytorch():
    samples = [(rand(1, 2, 9), rand(3, 2, n)) for n in (3, 5)]
    check(
        lambda x, w: F.conv1d(x, w) * 2,
        samples,
        [None, {2: dim("n", 2, 6)}],
        pytorch=["convolution"],
        atol=0.02,
    )


def test_padding_to_a_multiple_of_the_stride():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(2, 3, 4, 4), nn.Conv2d(3, 3, 2)

        def forward(self, x):
            x = self.first(F.pad(x, (0, -x.shape[3] % 4, 0, 1)))
            return self.second(F.pad(x, (0, 1, 1, 0)))

    samples = [(rand(1, 2, 11, n),) for n in (13, 16, 30)]
    check(Padded(), samples, [{3: loose(9, 32)}], atol=0.01)


def test_padding_before_a_convolution_that_runs_in_pytorch():
    samples = [(rand(1, n, 6, 6), rand(2, n, 3, 3)) for n in (3, 5)]
    check(
        lambda x, w: F.conv2d(F.pad(x, (0, 1, 0, 1)), w) * 2,
        samples,
        [{1: dim("n", 2, 8)}] * 2,
        pytorch=["convolution"],
        atol=0.02,
    )


@pytest.mark.parametrize(
    ("width", "dynamic", "declined"),
    [(2, True, True), (6, True, True), (1, True, False), (4, True, False), (2, False, False)],
)
def test_ragged_groups_with_dynamic_sizes_run_in_pytorch(width, dynamic, declined):
    model = nn.Sequential(nn.Conv2d(2 * width, 8, 3, padding=1, groups=2), nn.ReLU()).half()
    samples = [(rand(n, 2 * width, 16, 16).half(),) for n in ((3, 1, 4) if dynamic else (3,))]
    left = ["convolution"] if declined and upstream.is_rtx() else []
    check(model, samples, [{0: dim("b", 1, 4)}] if dynamic else None, pytorch=left, atol=0.02)


def test_a_computed_transposed_kernel_of_one_axis():
    sample = (rand(1, 2, 9), rand(2, 3, 3))
    check(
        lambda x, w: F.conv_transpose1d(x, w, stride=2) * 2,
        [sample],
        pytorch=["convolution"],
        atol=0.02,
    )


@pytest.mark.parametrize("rank", [1, 2])
def test_output_padding_and_no_batch(rank):
    layer = getattr(nn, f"ConvTranspose{rank}d")(2, 3, 3, stride=2, output_padding=1)
    check(layer, [(rand(2, *[5] * rank),)], atol=0.01)


def test_transposed_with_a_stride_and_a_dilation():
    layer = nn.ConvTranspose2d(2, 2, 3, stride=2, dilation=2)
    left = ["convolution"] if upstream.is_rtx() else []
    check(nn.Sequential(layer, nn.ReLU()), [(rand(1, 2, 5, 5),)], pytorch=left, atol=0.01)


def test_transposed_in_bfloat16():
    check(nn.ConvTranspose2d(4, 4, 3, 2, 1).bfloat16(), [(rand(1, 4, 5, 5).bfloat16(),)])


def test_patches_of_an_image_are_added_up_in_float32():
    check(nn.Conv2d(3, 64, 16, 16).half(), [(rand(3, 3, 48, 96).half(),)])
    assert [layer.output for layer in seen.of_kind("CONVOLUTION")] == [torch.float32]
