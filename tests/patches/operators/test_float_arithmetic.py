import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import check, compile_model, loose, on_device
from support.samples import FLOATS

EDGES = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 2.5, -2.5, 100, 0.3, 0.1])


def test_edges():
    def model(a, b):
        return a.trunc(), F.softplus(a), F.softplus(a, 3, 0.2), a.atan2(b)

    check(model, [(EDGES[:, None], EDGES)], ours="trunc softplus atan2", atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sample(1)
def test_remainders_and_rounded_quotients(dtype):
    def model(a, b):
        return a % b, a.fmod(b), a // b, a % -3

    a, b = torch.arange(-120, 120) * 0.75, torch.tensor([0.75, -1.5, 7, 49])
    check(model, [(a[:, None].to(dtype), b.to(dtype))], atol=1e-6)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.sample(1)
def test_remainders_are_exact_at_large_quotients(dtype):
    def model(a, b):
        return a.fmod(b), a % b, a.fmod(0.375)

    most = min(20, math.floor(math.log2(torch.finfo(dtype).max)) - 1)
    a, b = ((torch.rand(20000) + 1) * 2.0 ** torch.randint(-most, most, (20000,)) for _ in "ab")
    a, b = on_device([(a * torch.randn(20000).sign()).to(dtype), b.to(dtype)])
    want = [t.to(dtype) for t in model(a.double(), b.double())]
    torch.testing.assert_close(list(compile_model(model, (a, b))(a, b)), want, rtol=0, atol=0)


def test_remainders_at_the_ends_of_the_range():
    tiny, huge = torch.finfo().tiny, 3e38
    ends = torch.tensor([math.nan, math.inf, -math.inf, 0, 5, -5])
    a = torch.cat([ends.repeat_interleave(6), torch.tensor([9, -9, huge, 7])])
    b = torch.cat([ends.repeat(6), torch.tensor([tiny, tiny, 2.0**126, huge])])
    a, b = on_device([a, b])
    want = torch.fmod(a.double(), b.double()).float()
    torch.testing.assert_close(compile_model(torch.fmod, (a, b))(a, b), want, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_small_values_keep_their_digits(dtype):
    def model(x):
        return x.log1p(), x.expm1()

    sizes = torch.logspace(-4, -0.1, 80)
    [x] = on_device([torch.cat([sizes, -sizes, EDGES]).to(dtype)])
    limits = {"rtol": max(1e-5, torch.finfo(dtype).eps), "atol": 0, "equal_nan": True}
    torch.testing.assert_close(compile_model(model, (x,))(x), model(x), **limits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.sample(1)
def test_remainders_are_exact_for_any_quotient(dtype):
    def anything():
        return (torch.randn(4000).sign() * 2 ** (torch.rand(4000) * 227 - 100)).to(dtype)

    def model(a, b):
        return a.fmod(b), a.abs().remainder(b.abs()), a.abs().remainder(3), a.fmod(0.375)

    sample = anything(), anything()
    got = compile_model(model, sample)(*on_device(sample))
    for ours, exact in zip(got, model(*(x.double() for x in sample)), strict=True):
        torch.testing.assert_close(ours.cpu(), exact.to(dtype), rtol=0, atol=0)


def test_numbers_beyond_the_range_of_half():
    """The expected values are computed as on CUDA, since the CPU rounds a term of a sum first."""

    def model(large, small):
        scaled = large / 65535.0, large / 256**2, small * 70000.0, large * 1e-8, small / 1e-7
        shifted = large - 70000, large + -70000.0, 70000 - large, torch.rsub(large, 4e4, alpha=2)
        weighted = small.add(small, alpha=1e5), small.sub(large, alpha=1e-8)
        others = large.div(1e5, rounding_mode=None), torch.rsub(small, 1, alpha=1e5)
        return *scaled, *shifted, *weighted, *others, large.sub(40000, alpha=2), small * 0 * -1e9

    inputs = on_device((torch.linspace(2e4, 3e4, 8).half(), torch.linspace(1e-4, 4e-3, 8).half()))
    expected = [y.half() for y in model(*(x.float() for x in inputs))]
    torch.testing.assert_close(list(compile_model(model, inputs)(*inputs)), expected)


def test_sizes_beyond_the_range_of_half():
    def model(x):
        count = x.shape[0] * 4096
        return x / count, x / (count * 1.5), x * (1e-3 / count) * 1000

    check(model, [(torch.full((n, 2), 6e4).half(),) for n in (8, 2, 20)], [{0: loose(2, 20)}])


def test_ordinary_numbers_and_epsilons_stay_in_half():
    def model(x):
        return (x * 65504 + 1e-6) / x.shape[0] ** 0.5, x * -math.inf, x * 0, x / x.shape[0]

    compiled = check(model, [(torch.rand(4, 2).half(),)], [{0: loose(2, 20)}])
    assert "float_arithmetic" not in compiled.meta["trt_patches"]["changed_by"]


def test_scalars_on_the_cpu_are_not_rounded_to_half():
    def model(x):
        return x / torch.tensor(1e5), x * torch.tensor(1e-8), x / torch.tensor(65536)

    check(model, [(torch.linspace(2e4, 3e4, 8).half(),)])
