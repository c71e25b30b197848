import pytest
import torch
from support import plans
from support.harness import GPU, check, compile_model, is_applied, loose, rand
from torch import nn

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("padded_columns"), reason="not needed here")


class Between(nn.Module):
    """Its first layer gives numbers above 1 for positive inputs."""

    def __init__(self, function, width=7, layer=nn.Linear, outputs=16):
        super().__init__()
        self.first, self.second, self.function = layer(16, width), layer(width, outputs), function
        nn.init.uniform_(self.first.weight, 0, 0.25)
        nn.init.constant_(self.first.bias, 1.5)
        self.half()

    def forward(self, x):
        return self.second(self.function(self.first(x)))


UNBOUNDED = {"log": torch.log, "root": lambda x: (x - 1).sqrt(), "power": lambda x: x**-2}
ROWS = [(rand(n, 16).abs().half(),) for n in (24, 7)]


def is_changed(compiled):
    return "padded_columns" in compiled.meta["trt_patches"]["changed_by"]


@pytest.mark.parametrize("kind", UNBOUNDED)
@pytest.mark.parametrize("dynamic", [None, [{0: loose()}]], ids=["static", "dynamic"])
@pytest.mark.sample(2)
def test_linear_layers(kind, dynamic):
    assert is_changed(check(Between(UNBOUNDED[kind]), ROWS[: 1 + bool(dynamic)], dynamic))


def test_convolutions():
    model = Between(torch.log, layer=lambda a, b: nn.Conv2d(a, b, 1))
    assert is_changed(check(model, [(rand(2, 16, 8, 8).abs().half(),)]))


@pytest.mark.skipif(GPU, reason="there `check` shows the wrong values")
def test_the_padding_comes_after_the_logarithm():
    def takes_the_log_of_padding():
        compiled = compile_model(Between(torch.log, outputs=1), ROWS[0], [{0: loose()}])
        return any("ConcLog" in name for name in plans.kernels(compiled))

    trt_patches.apply(skip="single_rows")  # whose spare row hides the padding from this test
    assert not takes_the_log_of_padding()
    trt_patches.apply(skip=["padded_columns", "single_rows"])
    assert takes_the_log_of_padding()


@pytest.mark.parametrize(("function", "width"), [(torch.log, 8), (torch.square, 7)])
def test_aligned_widths_and_bounded_functions_stay_as_they_are(function, width):
    assert not is_changed(compile_model(Between(function, width), ROWS[0]))


@pytest.mark.parametrize("lead", [(0,), (2, 1, 2, 1, 2, 1, 2)], ids=["empty", "eight axes"])
def test_shapes_at_the_limits(lead):
    check(Between(torch.log), [(rand(*lead, 16).abs().half(),)])
