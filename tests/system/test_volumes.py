"""Tensors of more than 2**31 elements."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, check, compile_model, dim, rand

from trt_patches.conversion.limits import MAX_VOLUME

SHAPE = (66000, 32768)
POSITIONAL = {
    "index": lambda x, i: x[i, i % 9],
    "index_put": lambda x, i: x.index_put((i, i % 9), x[0, :3], accumulate=True)[i, :9],
    "cumsum": lambda x, i: x.cumsum(1)[i, :9],
}
ALONG_AN_AXIS = {
    "max": lambda x, i: x - x.max(1, keepdim=True).values,
    "argmin": lambda x, i: (-x).argmin(1),
}
OTHERS = ALONG_AN_AXIS | {
    "slice": lambda x, i: x[1:, 1:] * 2,
    "layer_norm": lambda x, i: F.layer_norm(x, x.shape[1:]),
    "rms_norm": lambda x, i: F.rms_norm(x, x.shape[1:]),
    "slice_scatter": lambda x, i: x.slice_scatter(x[:, :4] * 2, 1, 0, 8, 2),
    "integers": lambda x, i: ((x > 500) * (x < 900)).amax(1),
}
INDICES = torch.tensor([5, 33001, 65999])


@pytest.mark.parametrize("name", POSITIONAL)
def test_a_declared_range_beyond_int32_runs_in_pytorch(name):
    sample = (rand(4, SHAPE[1]).round(), INDICES % 4)
    check(POSITIONAL[name], [sample], [{0: dim("n", 2, SHAPE[0])}, None], pytorch=[name])


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_a_reduction_along_an_axis_stays_in_the_engine(name):
    sample = (rand(4, SHAPE[1]), INDICES % 4)
    check(ALONG_AN_AXIS[name], [sample], [{0: dim("n", 2, SHAPE[0])}, None])


def test_a_position_in_the_whole_tensor_is_found_in_pytorch():
    check(torch.argmax, [(rand(4, SHAPE[1]),)], [{0: dim("n", 2, SHAPE[0])}], pytorch=["argmax"])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("declared", [True, False], ids=["static", "unbounded"])
@pytest.mark.parametrize("name", POSITIONAL | OTHERS)
def test_beyond_int32(name, declared):
    model, i = (POSITIONAL | OTHERS)[name], INDICES.to(DEVICE)
    x = (torch.arange(SHAPE[0], device=DEVICE) % 1000).half()[:, None].repeat(1, SHAPE[1])
    x[:, 1::2] += 1
    assert x.numel() > MAX_VOLUME
    if declared:
        compiled = compile_model(model, (x, i))
    else:  # the example is small, and the profile is 4096 times the least size
        compiled = compile_model(
            model, (x[:32], i % 32), [{0: torch.export.Dim("n", min=20)}, None]
        )
    for got, want in zip(compiled(x, i).split(4096), model(x, i).split(4096), strict=True):
        torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)
    torch.cuda.empty_cache()
