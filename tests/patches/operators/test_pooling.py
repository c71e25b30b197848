import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    OPTIONS,
    as_module,
    check,
    on_device,
    rand,
    seen,
    torch_tensorrt,
    upstream,
)
from torch import nn

MODELS = {
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (5, 7)),
    "adaptive, enlarging": lambda x: F.adaptive_avg_pool1d(x[0], 23),
    "adaptive volume": lambda x: F.adaptive_avg_pool3d(x, (2, 3, 4)),
    "adaptive maximum": lambda x: (F.adaptive_max_pool2d(x, (5, 20)), F.adaptive_max_pool3d(x, 2)),
    "unbatched": lambda x: (F.max_pool2d(x[0], 3), F.avg_pool2d(x[0], 2)),
    "ceil_mode": lambda x: (
        F.avg_pool2d(x, 3, 2, 1, True),
        F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
    ),
    "without the padding": lambda x: F.avg_pool2d(x, 3, 2, 1, True, False),
    "divisor": lambda x: F.avg_pool2d(x, (3, 2), divisor_override=5),
    "dilation": lambda x: F.max_pool2d(x, 2, 1, 1, 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample(4)
def test_windows(name, dynamic):
    shapes = [(2, 3, 12, 13), (2, 5, 9, 16)][: 1 + dynamic]
    auto = torch.export.Dim.AUTO(max=16)
    check(
        MODELS[name],
        [(rand(*s),) for s in shapes],
        [dict.fromkeys((1, 2, 3), auto)] if dynamic else None,
        atol=1e-5,
    )


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.adaptive_avg_pool1d(x, 16),
        lambda x: F.avg_pool1d(x, 2048),
        lambda x: F.max_pool1d(x, 2048, 1024),
    ],
)
def test_very_long_windows(pool):
    check(pool, [(rand(64, 1, 32768).half(),)])
    assert not (upstream.is_rtx() and seen.of_kind("POOLING"))


def test_what_the_layer_does_stays_with_it():
    stem = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(2))
    check(stem.half(), [(rand(1, 3, 8, 8).half(),)])
    assert len(seen.of_kind("POOLING")) == 3, "one of them finds the NaN"


def test_ceil_mode_that_changes_nothing_is_the_layers_too():
    check(lambda x: F.avg_pool2d(x, (2, 3), 2, (0, 1), True, False), [(rand(1, 3, 8, 9),)])
    assert seen.of_kind("POOLING")


@pytest.mark.parametrize("options", [{}, {"dilation": 2}, {"ceil_mode": True}], ids=str)
def test_a_window_with_a_nan_gives_nan(options):
    x = rand(2, 3, 8, 8)
    x[:, :, 2, ::4] = torch.nan
    check(lambda x: (F.max_pool2d(x, 3, 2, **options), F.adaptive_max_pool2d(x, 4)), [(x,)])


def test_the_places_of_adaptive_maxima_come_from_pytorch():
    check(
        lambda x: F.adaptive_max_pool2d(x * 2, 3, True),
        [(rand(2, 3, 8, 8),)],
        pytorch=["adaptive_max_pool2d"],
    )


def test_finding_the_nans_narrows_no_range():
    stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 3, 4))
    stem.extend([nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1)])
    ends = {"min_shape": (1, 3, 32, 32), "opt_shape": (2, 3, 48, 48), "max_shape": (4, 3, 96, 96)}
    model, spec = as_module(stem.half()), torch_tensorrt.Input(**ends, dtype=torch.float16)
    compiled = torch_tensorrt.compile(model, inputs=[spec], **OPTIONS)
    for x in on_device(rand(*shape).half() for shape in ends.values()):
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0.01)
