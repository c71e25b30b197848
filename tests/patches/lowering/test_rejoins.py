import pytest
import torch
from support.harness import GPU, check, compile_model, dim, rand, upstream
from support.plans import strides_an_output
from torch import nn

import trt_patches


class AfterConvolution(nn.Module):
    """Its kernel stores the channels last."""

    def __init__(self, then):
        super().__init__()
        self.convolution, self.then = nn.Conv2d(16, 16, 3).half(), then

    def forward(self, x):
        return self.then(self.convolution(x).relu())


def scaled_in_place(y):
    y = y * 2
    y[:, :1] *= 0.5
    return y


REJOINED = {
    "chunks": lambda y: torch.cat(y.chunk(2, 1), 1),
    "slices": lambda y: torch.cat([y[:, :3], y[:, 3:-2], y[:, -2:]], -3),
    "a slice updated in place": scaled_in_place,
}
SAMPLES = [(rand(n, 16, 8, 8).half(),) for n in (2, 3)]


@pytest.mark.parametrize("kind", REJOINED)
@pytest.mark.parametrize("dynamic", [None, [{0: dim(high=4)}]], ids=["static", "dynamic"])
def test_the_output_is_stored_by_rows(kind, dynamic):
    compiled = check(AfterConvolution(REJOINED[kind]), SAMPLES[: 1 + bool(dynamic)], dynamic)
    assert "rejoins" in compiled.meta["trt_patches"]["changed_by"]
    assert not strides_an_output(compiled)


@pytest.mark.skipif(GPU or not upstream.tensorrt_at_least("11.0"), reason="it is read off a plan")
def test_tensorrt_stores_it_by_channels_otherwise():
    trt_patches.apply(skip="rejoins")
    assert strides_an_output(compile_model(AfterConvolution(REJOINED["chunks"]), SAMPLES[0]))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
        lambda x: torch.cat(x.chunk(2, 1), 0),
        lambda x: torch.cat([x[:, :2], x[:, 1:3]], 1),
        lambda x: torch.cat([x[:, :2], x[:, 2:3]], 1),
        lambda x: torch.cat([x[:, :2], (x * 2)[:, 2:]], 1),
        lambda x: x.slice_scatter(x[:, :2], 1, 2, 4),
    ],
    ids=["swapped", "another axis", "overlapping", "incomplete", "two tensors", "another place"],
)
def test_other_parts_are_joined(model):
    compiled = check(model, [(rand(4, 4),)])
    assert "rejoins" not in compiled.meta["trt_patches"]["changed_by"]


def test_the_result_is_a_tensor_of_its_own():
    x = rand(4, 4)
    compiled = check(lambda x: (torch.cat(x.chunk(2)), x + 1), [(x,)])
    x = x.to("cuda" if GPU else "cpu")
    assert compiled(x)[0].data_ptr() != x.data_ptr()
