import pytest
import torch
import torch.nn.functional as F
from support.harness import check, compile_model, dim, loose, on_device, rand, seen

MODES = [
    ("nearest", None),
    ("bilinear", False),
    ("bilinear", True),
    ("bicubic", False),
    ("bicubic", True),
]
SAMPLES = [(rand(1, 2, h, w),) for h, w in ((12, 18), (9, 31), (26, 8))]
SIZES = [{2: dim("h", 8, 32), 3: dim("w", 8, 32)}]


@pytest.mark.parametrize(("mode", "aligned"), MODES)
@pytest.mark.sample(2)
def test_a_dynamic_size_and_a_fractional_scale(mode, aligned):
    def model(x):
        how = {"mode": mode, "align_corners": aligned}
        return F.interpolate(x[..., ::2, ::3], x.shape[2:], **how), F.interpolate(
            x, scale_factor=1.25, **how
        )

    check(model, SAMPLES, SIZES, ours=f"upsample_{mode}2d", atol=1e-4)


def test_nearest_picks_pytorchs_pixel_at_every_pair_of_sizes():
    def model(x, like):
        return F.interpolate(x, like.shape[0])

    def sample(a, b):
        return torch.arange(float(a))[None, None], torch.empty(b)

    compiled = compile_model(model, sample(5, 9), [{2: dim("a", 2, 99)}, {0: dim("b", 2, 99)}])
    for a, b in ((a, b) for a in range(2, 99, 6) for b in range(2, 99, 3)):
        inputs = on_device(sample(a, b))
        assert torch.equal(compiled(*inputs), model(*inputs)), (a, b)


def test_a_whole_scale_stays_with_the_layer():
    check(lambda x: F.interpolate(x, scale_factor=2.0), SAMPLES, SIZES)
    assert seen.of_kind("RESIZE")


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("to", [{"size": (3, 14)}, {"scale_factor": 0.6}], ids=str)
def test_antialiasing(mode, to):
    def model(x):
        return F.interpolate(x, mode=mode, antialias=True, **to)

    check(model, [(rand(n, 2, 11, 8),) for n in (2, 3)], [{0: dim()}], atol=1e-5)


def test_antialiasing_keeps_a_nan_to_its_neighbours():
    x = rand(1, 1, 16, 16)
    x[..., 8, 8] = torch.nan
    check(lambda x: F.interpolate(x, (7, 7), mode="bilinear", antialias=True), [(x,)], atol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_second_half_of_a_dynamic_axis(mode):
    def model(x):
        return F.interpolate(x[:, :, x.shape[2] // 2 :], scale_factor=2.0, mode=mode) + 1

    check(model, [(rand(3, 4, n),) for n in (12, 7, 33)], [{2: loose(7, 33)}])


@pytest.mark.parametrize(("mode", "axes"), [("linear", 1), ("bilinear", 2), ("trilinear", 3)])
def test_a_scale_that_changes_no_size_copies(mode, axes):
    check(lambda x: F.interpolate(x, scale_factor=1.1, mode=mode), [(rand(1, 2, *[8] * axes),)])


def test_a_scale_that_changes_only_some_of_the_dynamic_sizes():
    def model(x):
        return F.interpolate(x, scale_factor=(1.125, 1), mode="bilinear")

    check(model, [(rand(1, 2, n, 3),) for n in (12, 2, 7, 8)], [{2: loose(2, 20)}], atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "factors"),
    [("bicubic", (1.1, 1.1)), ("nearest", (1.1, 1.5)), ("nearest-exact", (1.1, 1.5))],
)
def test_what_only_cuda_copies(mode, factors):
    """The expected value has a factor of 1 instead, at which the CPU agrees."""
    [x] = on_device((rand(1, 2, 8, 5),))
    compiled = compile_model(lambda x: F.interpolate(x, scale_factor=factors, mode=mode), (x,))
    exact = [1.0 if factor == 1.1 else factor for factor in factors]
    torch.testing.assert_close(compiled(x), F.interpolate(x, scale_factor=exact, mode=mode))


def test_nearest_exact_where_a_dynamic_axis_may_keep_its_size():
    def model(x, factor=1.125):
        return F.interpolate(x, scale_factor=(factor, 2), mode="nearest-exact")

    compiled = compile_model(model, (rand(1, 2, 12, 3),), [{2: loose(2, 20)}])
    for height, factor in ((7, 1), (17, 1.125)):
        [x] = on_device((rand(1, 2, height, 3),))
        assert torch.equal(compiled(x), model(x, factor))


def test_antialiasing_of_an_axis_that_keeps_its_size_runs_in_pytorch():
    def model(x):
        return F.interpolate(x * 2, scale_factor=(1.1, 0.5), mode="bilinear", antialias=True)

    check(model, [(rand(1, 2, 8, 8),)], pytorch=["_upsample_bilinear2d_aa"])
