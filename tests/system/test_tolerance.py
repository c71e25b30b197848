"""The table of planted faults and honest roundings, at `verify`'s default tolerance."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support.decoder import WIDTH, Decoder
from support.harness import DEVICE, compile_model

from trt_patches import verify

pytestmark = pytest.mark.once
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
DEPTHS = pytest.mark.parametrize("layers", [1, 8, 32])


@functools.cache
def subject(layers, dtype):
    torch.manual_seed(layers)
    return Decoder(layers).to(DEVICE, dtype), torch.randn(2, 24, WIDTH).to(DEVICE, dtype)


def having(**changes):
    def variant(model):
        changed = copy.copy(model)
        vars(changed).update(changes)
        return changed

    return variant


def then(function):
    return lambda model: lambda x: function(model(x))


def changed_at(key, change):
    def function(y):
        y[key] = change(y[key])
        return y

    return then(function)


FAULTS = {
    "scaled by 1.3": then(lambda y: y * 1.3),
    "scaled by 0.5": then(lambda y: y * 0.5),
    "wrong rotary base": having(base=5e5),
    "doubled attention scale": having(scale=0.5),
    "no causal mask": having(causal=False),
    "relu for silu": having(activation=F.relu),
    "last layer skipped": lambda model: having(layers=model.layers[:-1])(model),
    "one token lost": changed_at((0, 5), torch.zeros_like),
    "three elements off": changed_at((1, 7, slice(3)), lambda part: part + 3),
}


def in_halves(x, weight, bias):
    parts = zip(x.chunk(2, -1), weight.chunk(2, -1), strict=True)
    return sum(a @ b.T for a, b in parts) + bias


def in_tf32(x, weight, bias):
    def rounded(t):
        fraction, exponent = t.frexp()
        return torch.ldexp((fraction * 2**11).round() / 2**11, exponent)

    return F.linear(rounded(x.float()), rounded(weight.float()), bias.float()).to(x.dtype)


def by_products(q, k, v, is_causal, scale):
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v


ROUNDINGS = {
    "all in float64": lambda model: lambda x: copy.deepcopy(model).double()(x.double()).to(x.dtype),
    "sums in two halves": having(linear=in_halves),
    "products in TF32": having(linear=in_tf32),
    "attention unfused": having(attend=by_products),
    "silu in two steps": having(activation=lambda t: t * t.sigmoid()),
}


@DTYPES
@DEPTHS
@pytest.mark.sample(3)
def test_every_fault_is_caught_and_no_rounding(layers, dtype):
    model, x = subject(layers, dtype)
    reports = {name: verify(model, make(model), x) for name, make in (FAULTS | ROUNDINGS).items()}
    assert {name for name, report in reports.items() if not report} == set(FAULTS)
    assert all("eager's own error" in report.judged_by for report in reports.values())


@DTYPES
@pytest.mark.parametrize("layers", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (8, 32))])
def test_an_engine_raises_no_alarm(layers, dtype):
    model, x = subject(layers, dtype)
    report = verify(model, compile_model(model, (x,), disable_tf32=False), x)
    assert report, report


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_precision_is_allowed_for_only_where_it_was_asked_for(half):
    model, x = subject(2, torch.float32)
    compiled = compile_model(model, (x,), enable_autocast=True, autocast_low_precision_type=half)
    report = verify(model, compiled, x)
    assert report, report
    assert str(half).removeprefix("torch.") in report.judged_by
    assert not verify(having(base=5e5)(model), compiled, x)
    coarse = copy.deepcopy(model).bfloat16()
    assert not verify(model, lambda x: coarse(x.bfloat16()).float(), x)


@DTYPES
@pytest.mark.parametrize("fill", [-1e4, -1e9, "lowest", -torch.inf])
@pytest.mark.parametrize("columns", [1, WIDTH - 4])
@pytest.mark.sample(8)
def test_fill_values_hide_nothing(columns, fill, dtype):
    model, x = subject(1, dtype)

    def masked(inner):
        def function(x):
            y = inner(x)
            lowest = torch.finfo(y.dtype).min
            y[..., :columns] = lowest if fill == "lowest" else torch.tensor(fill).to(y.dtype)
            return y

        return function

    assert verify(masked(model), masked(ROUNDINGS["sums in two halves"](model)), x)
    assert not verify(masked(model), masked(FAULTS["scaled by 1.3"](model)), x)


@DTYPES
@pytest.mark.parametrize("count", [1, 3, 10])
@pytest.mark.sample(4)
def test_a_few_values_raise_no_alarm(count, dtype):
    model, _ = subject(1, dtype)
    honest = ROUNDINGS["sums in two halves"](model)
    samples = list(torch.randn(20, 1, 4, WIDTH).to(DEVICE, dtype))
    report = verify(lambda x: model(x)[0, -1, :count], lambda x: honest(x)[0, -1, :count], samples)
    assert report, report


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_folded_batch_norm_raises_no_alarm(dtype):
    norm = torch.nn.BatchNorm2d(16).eval()
    norm.running_mean.normal_(8), norm.running_var.uniform_(0.5, 2)
    x = (torch.randn(4, 16, 8, 8) + norm.running_mean[:, None, None]).to(DEVICE, dtype)
    compiled = compile_model(norm.to(DEVICE, dtype), (x,))
    report = verify(norm, compiled, x)
    assert report, report
    assert not verify(norm, lambda x: compiled(x) * 1.3, x)


def test_tiny_values_are_judged_by_their_own_scale():
    x = torch.rand(100) * 1e-8
    assert not verify(lambda x: x * 2, lambda x: x * 3, x)


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (torch.exp, torch.float64, "no type is wider"),
        (lambda x: x.view(torch.int16).view(x.dtype).exp(), torch.bfloat16, "reads the bits"),
    ],
)
def test_without_a_wider_run_it_says_so(function, dtype, reason):
    x = torch.randn(100, dtype=dtype)
    assert reason in verify(function, lambda x: 1 / function(-x), x).judged_by
    assert verify(function, lambda x: 1 / function(-x), x)
    assert not verify(function, lambda x: function(x) * 1.1, x)


def test_a_wider_run_that_goes_another_way_excuses_nothing():
    def model(x):
        return x * (2 if x.dtype == torch.float16 else 9)

    report = verify(model, lambda x: x * 3, torch.randn(100).half())
    assert not report
    assert "rounding is estimated for output" in str(report)
