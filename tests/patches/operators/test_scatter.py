import pytest
import torch
from support.harness import DEVICE, check, dim, rand, seen, upstream
from support.samples import ALL, masks


def test_masked_scatter():
    samples = [(rand(n, 4), mask, rand(60)) for n in (5, 15) for mask in masks(n, 1)]
    n = dim("n", 2, 15)
    check(torch.masked_scatter, samples, [{0: n}, {0: n}, None], ours="masked_scatter")


def test_scatter_and_scatter_add():
    def model(x, index, source):
        return (
            x.scatter(1, index[:, :1], 0.75),
            x.scatter(1, index[:, :1], source),
            x.scatter_add(1, index, source),
        )

    samples, n = (
        [(rand(n, 5).half(), torch.randint(5, (n, 3)), rand(n, 4).half()) for n in (4, 9)],
        dim(),
    )
    check(model, samples, [{0: n}] * 3, ours="scatter scatter_add")


@pytest.mark.parametrize(
    "key",
    [
        slice(1, None),
        slice(-3, -1),
        slice(1, None, 3),
        slice(None, 100),
        -1,
        (ALL, 2),
        (slice(2, 4), slice(None, None, 2)),
    ],
    ids=str,
)
def test_slice_and_select_assignment(key):
    def model(x):
        y = x * 2
        y[key] = x[key] + 1
        return y

    check(model, [(rand(n, 6),) for n in (9, 7, 20)], [{0: dim("n", 7, 20)}])
    assert seen.converted & {"slice_scatter", "select_scatter", "copy"}


def test_filling_an_empty_tensor():
    def model(x):
        y = torch.empty(x.shape[0], 4, dtype=x.dtype, device=DEVICE)
        y[:, ::2], y[:, 1::2] = x, 7
        return y

    check(
        model,
        [(rand(n, 2, dtype=torch.int64),) for n in (3, 8)],
        [{0: dim()}],
        ours="slice_scatter",
    )


def test_out_of_place_cache_write_leaves_the_input_alone():
    def model(cache, position, key):
        return cache.index_copy(2, position, key), cache.slice_scatter(key, 2, 3, 4)

    check(
        model,
        [(rand(1, 2, 8, 4), torch.tensor([5]), rand(1, 2, 1, 4))],
        ours="index_copy slice_scatter",
    )


def test_int8():
    def model(x, i):
        return x.scatter(1, i, 3), x.scatter_add(1, i, x[:, :1])

    sample = (torch.full((3, 5), 100, dtype=torch.int8), torch.tensor([[1], [4], [0]]))
    held = upstream.tensorrt_at_least("11.2")
    check(model, [sample], pytorch=[] if held else ["scatter", "scatter_add", "slice"])
