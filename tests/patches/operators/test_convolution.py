import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import (
    GPU,
    as_module,
    check,
    compile_model,
    dim,
    loose,
    on_device,
    rand,
    seen,
    torch_tensorrt,
)
from torch import nn

import trt_patches
from trt_patches import upstream
from trt_patches.pipeline.outline import dynamic_engines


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


class Branches(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return [f((x[:, : f.in_channels] + n / 4).tanh()) for n, f in enumerate(self.layers)]


def depthwise(*windows):
    return Branches(*(nn.Conv2d(24, 24, n, padding=n // 2, groups=24) for n in windows))


def batches(dtype=torch.float32):
    return [(rand(n, 32, 12, 12).to(dtype),) for n in (3, 1, 2, 4)]


BATCH = [{0: dim("b", 1, 4)}]
ALIKE = {
    "windows": lambda: depthwise(3, 5, 7, 5),
    "widths": lambda: Branches(
        *(nn.Conv2d(n, 2 * n, 3, groups=2, bias=False) for n in (4, 8, 32))
    ).half(),
    "transposed": lambda: Branches(*(nn.ConvTranspose2d(32, 16, n, groups=4) for n in (3, 5))),
}


@pytest.mark.skipif(not upstream.is_rtx(), reason="the fault is TensorRT-RTX's")
@pytest.mark.parametrize("name", ALIKE)
def test_grouped_convolutions_do_not_share_a_kernel(name):
    model = ALIKE[name]()
    samples = batches(model.layers[0].weight.dtype)
    compiled = check(model, samples, BATCH, atol=0.02)
    assert not plans.confuses_groups(compiled)
    trt_patches.verify(as_module(model), compiled, [*map(on_device, samples)]).raise_if_failed()


@pytest.mark.skipif(not (upstream.is_rtx() and upstream.at_least("2.13")), reason="needs RTX 1.6")
def test_without_the_patch_they_do_and_verify_sees_it():
    trt_patches.apply(skip=["convolution", "self_check"])
    model, samples = as_module(depthwise(5, 7, 5, 7)), [*map(on_device, batches())]
    compiled = compile_model(model, samples[0], BATCH)
    if GPU:
        assert not trt_patches.verify(model, compiled, samples)
        [engine] = dynamic_engines(compiled)
        assert engine.runtime_settings.dynamic_shapes_kernel_specialization_strategy == "lazy"
    else:
        assert plans.confuses_groups(compiled)
        assert len(dynamic_engines(compiled)) == 1


@pytest.mark.parametrize(
    ("windows", "dtype", "dynamic"),
    [
        ((5, 5), torch.float32, BATCH),
        ((3, 5), torch.float16, BATCH),
        ((3, 5), torch.float32, None),
    ],
    ids=["one shape", "half", "static"],
)
def test_no_idle_groups_where_kernels_are_not_confused(windows, dtype, dynamic):
    samples = batches(dtype)[: 4 if dynamic else 1]
    compiled = check(depthwise(*windows).to(dtype), samples, dynamic, atol=0.02)
    assert "convolution" not in compiled.meta["trt_patches"]["changed_by"]


# Each with the inputs of a group once it is merged, and once it is padded.
NARROW_GROUPS = {
    "RegNet's last stage": (lambda: nn.Conv2d(368, 368, 3, 1, 1, groups=46, bias=False), 16, 16),
    "an odd number of groups": (lambda: nn.Conv2d(376, 376, 3, 1, 1, groups=47), 16, 16),
    "from four channels to eight": (lambda: nn.Conv2d(184, 368, 3, 1, 1, groups=46), 16, 16),
    "from four channels to 16": (lambda: nn.Conv2d(184, 736, 3, 1, 1, groups=46), 16, 16),
    "from six channels to eight": (lambda: nn.Conv2d(276, 368, 3, 1, 1, groups=46), 18, 16),
    "from two channels, as it is": (lambda: nn.Conv2d(92, 368, 3, 1, 1, groups=46), 2, 2),
    "transposed": (lambda: nn.ConvTranspose2d(368, 368, 3, 1, 1, groups=46), 16, 16),
}


@pytest.mark.skipif(not upstream.is_rtx(), reason="the fault is TensorRT-RTX's")
@pytest.mark.parametrize("name", NARROW_GROUPS)
@pytest.mark.parametrize("is_mixed", [True, False], ids=["merged", "padded"])
@pytest.mark.sample(4)
def test_narrow_groups_are_right_for_small_and_large_batches(name, is_mixed):
    trt_patches.apply(skip="self_check")
    make, *widths = NARROW_GROUPS[name]
    layer = make()
    # This sum is long enough to be made in float32, so the error is that of the groups.
    mixing = [nn.ReLU(), nn.Conv2d(layer.out_channels, 8, 3)] * is_mixed
    model = as_module(nn.Sequential(layer, *mixing).half())
    samples = [(rand(n, layer.in_channels, 7, 7).half(),) for n in (3, 1, 8, 5)]
    compiled = check(model, samples, [{0: dim("b", 1, 8)}], atol=0.02)
    trt_patches.verify(model, compiled, [*map(on_device, samples)]).raise_if_failed()
    if not GPU:  # there the values tell
        [(groups, (_, width, *_))] = [each for each in plans.convolutions(compiled) if each[0] > 1]
        assert width == widths[not is_mixed]
        assert (groups < layer.groups) == (is_mixed and width > 2)


def test_an_infinity_stays_in_its_group():
    x = rand(2, 32, 5, 5)
    x[0, 0, 2, 2] = torch.inf
    model = as_module(nn.Conv2d(32, 32, 3, groups=4))
    compiled = compile_model(model, (x,), BATCH)
    assert torch.equal(compiled(*on_device([x])).isfinite(), model(*on_device([x])).isfinite())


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


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (lambda: nn.ConvTranspose1d(4, 16, 5, 2, 2, groups=2), [(12,), (7,)]),
        (lambda: nn.ConvTranspose1d(33, 33, 3, 2, 1, 1, groups=3, bias=False), [(12,), (33,)]),
        (lambda: nn.ConvTranspose1d(4, 4, 2, 3, groups=4), [(5,), (2,)]),
        (lambda: nn.ConvTranspose2d(6, 4, (3, 4), (3, 2), (0, 1), (2, 1), 2), [(5, 4), (9, 4)]),
        (lambda: nn.ConvTranspose3d(3, 2, 2, 2), [(8, 68, 20), (3, 68, 20)]),
    ],
    ids=["groups", "output padding", "gaps", "an image", "a volume"],
)
@pytest.mark.parametrize("dynamic", [None, [{2: loose()}]], ids=["static", "dynamic"])
@pytest.mark.sample(3)
def test_strided_transposed_kernels_that_leave_holes(layer, sizes, dynamic):
    model = layer()
    samples = [(rand(3, model.in_channels, *size),) for size in sizes[: 1 + bool(dynamic)]]
    check(model, samples, dynamic, atol=1e-4)
    assert not (upstream.is_rtx() and model.groups > 1 and seen.of_kind("DECONVOLUTION"))


def test_transposed_in_bfloat16():
    check(nn.ConvTranspose2d(4, 4, 3, 2, 1).bfloat16(), [(rand(1, 4, 5, 5).bfloat16(),)])


@pytest.mark.parametrize("stride", [16, 10])
def test_patches_of_an_image_are_added_up_in_float32(stride):
    check(nn.Conv2d(3, 64, 16, stride).half(), [(rand(3, 3, 48, 96).half(),)])
    assert [x.output for x in seen.of_kind("CONVOLUTION", "MATRIX_MULTIPLY")] == [torch.float32]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.ConvTranspose2d(16, 16, 2, groups=16), (3, 16, 9, 9)),
        (
            lambda: nn.ConvTranspose2d(6, 4, (3, 2), padding=(2, 0), dilation=2, groups=2),
            (3, 6, 5, 5),
        ),
        (lambda: nn.ConvTranspose1d(8, 8, 1, stride=2), (3, 8, 1)),
        (lambda: nn.ConvTranspose2d(8, 4, 3, stride=2, padding=1), (3, 8, 1, 5)),
        (lambda: nn.ConvTranspose1d(4, 4, 2, padding=2), (3, 4, 9)),
    ],
    ids=["depthwise", "grouped and dilated", "one position", "one row", "more padding than reach"],
)
@pytest.mark.parametrize("dynamic", [None, [{0: dim(high=4)}]], ids=["static", "dynamic"])
@pytest.mark.sample(3)
def test_transposed_with_nothing_to_spread_out(layer, shape, dynamic):
    model = nn.Sequential(layer(), nn.Tanh()).bfloat16()
    check(model, [(rand(*shape).bfloat16(),)], dynamic)
    is_plain = model[0].stride == (1,) * (len(shape) - 2) or shape[2:] == (1,)
    if upstream.is_rtx() and is_plain and model[0].padding != (2,):
        assert not seen.of_kind("DECONVOLUTION")


@pytest.mark.gpu
@pytest.mark.skipif(not (upstream.is_rtx() and upstream.at_least("2.13")), reason="needs RTX 1.6")
def test_models_that_share_a_runtime_cache_keep_their_own_kernels():
    models, samples = [as_module(depthwise(n)) for n in (5, 7)], [*map(on_device, batches())]
    compiled = [compile_model(model, samples[0], BATCH) for model in models]
    with torch_tensorrt.runtime.runtime_cache(compiled, ""):
        for model, engines in zip(models, compiled, strict=True):
            trt_patches.verify(model, engines, samples).raise_if_failed()


@pytest.mark.skipif(not upstream.is_rtx() or upstream.release() != "2.12", reason="needs 2.12")
def test_only_the_same_grouped_convolutions_share_a_cache_file(tmp_path):
    samples, paths = [*map(on_device, batches())], []
    for window in (5, 7, 5):
        model = as_module(depthwise(window))
        compiled = compile_model(model, samples[0], BATCH, runtime_cache_path=f"{tmp_path}/cache")
        paths += [engine.settings.runtime_cache_path for engine in compiled.children()]
        if GPU:
            trt_patches.verify(model, compiled, samples).raise_if_failed()
            for engine in compiled.children():
                engine._save_runtime_cache()
    assert paths[0] == paths[2] != paths[1]


@pytest.mark.parametrize("axis", [0, 2], ids=["batch", "length"])
def test_a_number_added_to_a_dynamic_convolution(axis):
    class Shifted(torch.nn.Conv1d):
        def forward(self, x):
            return super().forward(x) + 3

    samples = [(rand(4, 8, 12).narrow(axis, 0, n).contiguous(),) for n in (4, 3)]
    check(Shifted(8, 8, 1), samples, [{axis: loose(2, 16)}], atol=1e-5)


@pytest.mark.parametrize("channels", [1, 8])
def test_a_number_for_each_sample_added_to_a_convolution(channels):
    class Shifted(torch.nn.Conv2d):
        def forward(self, x, shift):
            return super().forward(x) + shift[:, None, None, None]

    sample = rand(4, 8, 7, 7).half(), rand(4).half() * 5
    compiled = check(Shifted(8, channels, 3).half(), [sample])
    assert not plans.overreads_a_residual(compiled)


def test_a_transposed_volume_in_bfloat16():
    layer = nn.ConvTranspose3d(4, 2, 2, 2).bfloat16()
    check(layer, [(rand(2, 4, 8, 4, 4).bfloat16(),)])
    assert not seen.of_kind("DECONVOLUTION")  # with which the engine would not start
