import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand
from support.samples import FLOATS, affine

from trt_patches.patches.operators import group_norm


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_group_norm_of_static_shapes(dtype):
    def model(weight, bias, *images):
        return [F.group_norm(x, 8, weight, bias) for x in images] + [F.group_norm(images[0], 2)]

    shapes = [(2, 64, 64, 64), (1, 64, 9, 64), (3, 64, 7, 5), (2, 64, 1001), (1, 64, 3, 8, 8)]
    sample = [rand(64), rand(64), *(rand(*shape) * 3000 for shape in shapes)]
    check(model, [[t.to(dtype) for t in sample]], ours="native_group_norm")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_group_norm_of_a_dynamic_image(dtype):
    samples = [((rand(b, 64, n, 64) * 3000).to(dtype),) for b, n in ((2, 64), (1, 9))]
    model = affine(torch.nn.GroupNorm(8, 64)).to(dtype)
    check(model, samples, [{0: dim("b", 1), 2: dim()}], ours="native_group_norm")


@pytest.mark.parametrize("per_channel", [True, False], ids=["rtx", "standard"])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_group_norm_without_the_group_kernel(dtype, per_channel, monkeypatch):
    monkeypatch.setattr(group_norm, "_suits_group_kernel", lambda x, groups: False)
    monkeypatch.setattr(group_norm, "_layer_scales_channels", lambda: per_channel)
    samples = [((rand(b, 8, n, 6) * 3000).to(dtype),) for b, n in ((2, 5), (1, 9))]
    check(
        affine(torch.nn.GroupNorm(2, 8)).to(dtype),
        samples,
        [{0: dim("b", 1), 2: dim()}],
        ours="native_group_norm",
    )


def test_group_norm_statistics():
    check(
        lambda x: torch.native_group_norm(x, None, None, 2, 6, 20, 3, 1e-5),
        [(rand(2, 6, 20),)],
        ours="native_group_norm",
    )


@pytest.mark.parametrize("shape", [(8, 5, 1), (8, 5)])
def test_groups_of_one_element(shape):
    model = affine(torch.nn.GroupNorm(5, 5)).half()
    check(model, [(rand(*shape, dtype=torch.float16),)], ours="native_group_norm", atol=2e-3)
