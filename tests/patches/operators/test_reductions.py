import math

import pytest
import torch
from support.harness import check, dim, rand, seen
from support.samples import FLOATS


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool], ids=str)
def test_integers_are_exact(dtype):
    def model(x):
        places = () if dtype == torch.bool else (x.argmax(), x.argmin(1, keepdim=True))
        return x.sum(0), x.prod(1), x.amax(), x.amin((0, 1)), x.any(0), *x.max(1), *places

    samples = [(rand(n, 5, dtype=dtype),) for n in (4, 9)]
    check(model, samples, [{0: dim()}], ours="sum prod amax")


def test_the_first_of_equal_values_wins_and_nan_beats_all():
    x = torch.tensor([[1.0, 3, 3, 0], [5, math.nan, 9, math.nan], [0, 0, 0, 0]])
    check(
        lambda x: (*x.max(1), *x.min(1, keepdim=True), x[0].argmax(0)),
        [(x,)],
        ours="max min argmax",
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dynamic", [None, [{0: dim()}]], ids=["static", "dynamic"])
def test_the_place_of_an_extreme_is_the_first_nan(dtype, dynamic):
    inf, nan = math.inf, math.nan
    x = torch.tensor([[inf, -inf, nan, nan], [nan, nan, nan, nan], [1, 7, 7, 1]], dtype=dtype)

    def model(x):
        return x.argmax(1), x.argmin(-1), x.argmax(0, keepdim=True), x.argmin(0)

    check(model, [(x,)], dynamic)


def test_scalars():
    check(lambda x: (x.sum(0), x.mean(-1), x.amax(), x.argmax(), *x.min(0)), [(torch.tensor(3.0),)])


def test_sorting_booleans_runs_in_pytorch():
    check(lambda x: (x > 0).sort().values, [(rand(9),)], pytorch=["sort"])


def test_one_term_is_not_reduced():
    def model(x):
        return x.sum(1, keepdim=True) * 2, x.mean(-1) + 1, x.amax(1), x.prod(1)

    x = torch.tensor([[2.0], [math.nan], [-3]]).bfloat16()
    check(model, [(x,), (x[:2],)], [{0: dim()}], atol=0)
    assert not seen.of_kind("REDUCE")
