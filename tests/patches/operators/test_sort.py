import math

import pytest
import torch
from support.harness import GPU, check, compile_model, dim, on_device, rand
from support.samples import FLOATS


def test_sort_along_the_default_axis_and_of_a_scalar():
    check(lambda x: tuple(x.sort()), [(rand(n, 5),) for n in (3, 8)], [{0: dim()}])
    check(lambda x: x.sum().sort().values * 2, [(rand(3, dtype=torch.int64),)], pytorch=["sort"])


def test_sort_of_a_vector():
    check(lambda x, y: (*x.sort(0, True), x.argsort(), *y.sort()), [(rand(5), rand(1))])


def test_topk_of_a_vector():
    check(
        lambda x: tuple(x.topk(3, largest=False)), [(rand(n),) for n in (9, 30)], [{0: dim(low=4)}]
    )


def shuffled_extremes(count, dtype, more):
    """No two in a row are equal, since the order of equal values is open."""
    limits = torch.finfo(dtype)
    row = [math.nan, math.inf, limits.max, 2, limits.tiny, 0, -3, limits.min, -math.inf]
    row += range(10, 10 + more)
    return torch.tensor(row, dtype=dtype)[torch.rand(count, len(row)).argsort(1)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("dynamic", "more"), [(None, 30), ([{0: dim()}], 0)], ids=["long", "dynamic"]
)
@pytest.mark.sample(3)
def test_a_nan_ranks_above_infinity(dtype, dynamic, more):
    def model(x):
        return *x.sort(), *x.topk(4), *x.T.topk(3, 0, largest=False), *x[0].sort(descending=True)

    check(model, [(shuffled_extremes(12, dtype, more),)], dynamic, ours="sort topk", atol=1e-45)


def test_a_row_of_nans_or_of_infinities_gives_each_place_once():
    x = torch.tensor([[math.nan], [math.inf], [-math.inf]]).repeat(1, 40)

    def model(x):
        return x.topk(2).values, x.argsort().sort().values, x.argsort(1, True).sort().values

    check(model, [(x,)])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_integers_are_ranked_exactly(dtype):
    top, bottom = torch.iinfo(dtype).max, torch.iinfo(dtype).min
    x = torch.tensor([[top - 1, bottom, top, 0, bottom + 1, top - 2]], dtype=dtype)
    check(
        lambda x: (*x.sort(), *x.sort(1, True), *x.topk(2), *x[0].topk(2)), [(x,)], ours="sort topk"
    )


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.sample(2)
def test_a_dynamic_number_of_results(largest, dtype):
    def model(x):
        values, places = x.topk(x.shape[1] - 1, largest=largest)
        return (
            values,
            x.gather(1, places),
            x.sort(1, largest).values,
            x.sort(1, largest).indices.sum(1),
        )

    samples = [rand(3, length, dtype=dtype) for length in (9, 3, 40)]
    for x in samples:  # these tie with the padding
        x[0, 1:], x[1, 1:] = -math.inf, math.nan
    check(model, [(x,) for x in samples], [{1: dim("length", 3, 40)}], ours="sort topk")


def test_too_many_results_or_a_wide_range_of_them_run_in_pytorch():
    check(lambda x: (x * 2).sort().values, [(rand(2, 3841),)], pytorch=["sort"])
    check(
        lambda x: (x * 2).sort(0).values, [(rand(5, 3),)], [{0: dim("n", 2, 81)}], pytorch=["sort"]
    )


@pytest.mark.skipif(not GPU and torch.__version__ < "2.14", reason="cannot be exported on the CPU")
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("quantile", [torch.quantile, torch.nanquantile])
@pytest.mark.sample(2)
def test_quantiles_of_nans(quantile, axis):
    """The ranks can be float64."""
    x = torch.tensor([[3, math.nan, 1, 8, 2], [math.nan, 5, math.nan, 4, 9]])
    check(lambda x: quantile(x, 0.5, axis), [(x,)], ours="sort", truncate_double=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_largest_numbers_keep_their_order(dtype):
    largest = torch.tensor(torch.finfo(dtype).max, dtype=dtype)
    before = largest.nextafter(torch.zeros_like(largest))
    ends = torch.tensor([largest, before, math.inf, largest, before, math.nan], dtype=dtype)
    x = torch.cat([ends, -ends[:3], torch.arange(28).to(dtype)])
    for model in (lambda x: x.sort().values, lambda x: x.topk(5).values):
        [given] = on_device([x])
        got = compile_model(model, (x,))(given)
        torch.testing.assert_close(got, model(given), rtol=0, atol=0, equal_nan=True)
