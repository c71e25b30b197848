import pytest
import torch
import torch.nn.functional as F
from support.harness import GPU, check, dim, rand, seen

from trt_patches.patches.operators import group_norm
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import change_decompositions

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def affine(module):
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layer_norm_of_values_whose_squares_overflow_half(dtype):
    samples = [((rand(n, 256) * 3000).to(dtype),) for n in (4, 1, 9)]
    check(
        affine(torch.nn.LayerNorm(256)).to(dtype),
        samples,
        [{0: dim("n", 1)}],
        ours="native_layer_norm",
    )
    [layer] = seen.of_kind("NORMALIZATION")
    assert layer.inputs == [dtype] * 3, "a cast costs time"


@pytest.mark.parametrize(
    ("weight", "bias"), [(False, False), (True, False), (False, True), (True, True)]
)
def test_layer_norm_with_optional_run_time_weights_over_dynamic_axes(weight, bias):
    def model(x, w, b):
        return F.layer_norm(x, x.shape[1:], w if weight else None, b if bias else None)

    samples, n = [(rand(3, n, 8), rand(n, 8), rand(n, 8)) for n in (5, 2, 30)], dim()
    check(model, samples, [{1: n}, {0: n}, {0: n}], ours="native_layer_norm")


@pytest.mark.skipif(GPU, reason="eager PyTorch mixes these types only on the CPU")
def test_layer_norm_does_not_round_wider_weights():
    sample = (rand(4, 64).half(), rand(64) + 1e5, torch.zeros(64))
    check(lambda x, w, b: F.layer_norm(x * 1e-5, [64], w, b), [sample], ours="native_layer_norm")
    assert seen.of_kind("NORMALIZATION")[0].inputs == [torch.float32] * 3


@pytest.mark.parametrize("used", [slice(0, 3), slice(1, 2), slice(2, 3)], ids=str)
def test_layer_norm_statistics(used):
    samples = [(rand(n, 3, 16) + 5,) for n in (4, 9)]
    check(
        lambda x: torch.native_layer_norm(x, [3, 16], None, None, 1e-3)[used],
        samples,
        [{0: dim()}],
        ours="native_layer_norm",
    )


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


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fused_rms_norm_of_large_and_tiny_values(dtype):
    fused = torch.ops.aten._fused_rms_norm.default
    samples = [
        ((rand(n, 64) * scale).to(dtype), rand(64, dtype=dtype))
        for n, scale in ((4, 3000), (7, 0.01))
    ]

    def model(x, weight):
        eps = torch.finfo(torch.float32).eps if x.dtype == torch.float64 else None
        return fused(x, [64], weight, eps)[0]

    with Edits() as edits:
        if not GPU:  # only a GPU's graph keeps the operator whole by itself
            change_decompositions(edits, {fused: lambda stock: None})
        check(model, samples, [{0: dim()}, None], ours="_fused_rms_norm")


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
def test_rms_norm_module(frontend):
    check(
        affine(torch.nn.RMSNorm([4, 32])).half(),
        [((rand(3, 4, 32) * 3000).half(),)],
        frontend=frontend,
    )
