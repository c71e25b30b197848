import pytest
import torch
import torch.nn.functional as F
from support.harness import as_module, check, compile_model, dim, on_device, rand, seen
from torch import nn


@pytest.mark.parametrize("affine", [False, True])
def test_dynamic_channels(affine):
    def model(x, weight, mean):
        return F.batch_norm(x, mean, mean.abs() + 1, *[weight if affine else None] * 2)

    samples, n = [(rand(2, n, 3, 4), rand(n), rand(n)) for n in (5, 9)], dim()
    check(model, samples, [{1: n}, {0: n}, {0: n}], atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rest", [(), (5, 6)], ids=["rows", "images"])
def test_without_running_statistics(dtype, rest):
    norm = (nn.BatchNorm2d if rest else nn.BatchNorm1d)(4, track_running_stats=False)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    samples = [((rand(n, 4, *rest) * 300 + 100).to(dtype),) for n in (16, 9)]
    check(norm.to(dtype), samples, [{0: dim()}], ours="_native_batch_norm_legit")


def test_a_dynamic_batch_and_length():
    norm = nn.BatchNorm1d(4)
    norm.running_mean.normal_()
    samples = [(rand(b, 4, n),) for b, n in ((2, 7), (5, 3))]
    check(norm, samples, [{0: dim("b"), 2: dim()}], atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("plain", [False, True], ids=["affine", "no weights"])
def test_halves_are_folded_into_a_convolution(dtype, plain):
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3, bias=not plain), nn.BatchNorm2d(16, 0.1, affine=not plain)
    )
    for tensor in (*model[1].parameters(), model[1].running_mean, model[1].running_var):
        tensor.uniform_(0.2, 2)
    check(model.to(dtype), [(rand(2, 8, 8, 8, dtype=dtype),)])
    assert [layer.kind for layer in seen.layers] == ["CONVOLUTION"]


def test_other_halves_keep_an_exact_scale():
    model = nn.BatchNorm1d(64)
    model.running_var.uniform_(0.2, 2)
    model, [x] = as_module(model.half()), on_device([rand(256, 64).half()])
    assert (compile_model(model, (x,))(x) != model(x)).float().mean() < 0.01


def test_weights_that_would_underflow_are_not_folded():
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
    model[0].weight.copy_(model[0].weight.sign() / 100)
    model[1].running_var.fill_(6e4)
    model[1].weight.fill_(1e-3)
    check(model.half(), [((rand(2, 8, 4, 4) * 1e4).half(),)])
