import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand, seen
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
