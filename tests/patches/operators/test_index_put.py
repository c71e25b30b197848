"""Out-of-place indexed, masked, accumulating and sliced writes."""

import pytest
import torch
from support.harness import (
    as_module,
    assigned,
    check,
    compile_model,
    dim,
    export,
    on_device,
    rand,
    seen,
    upstream,
)
from support.samples import ALL, assign, masks

from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import converts_by_stock


def distinct(count, below):
    """Some of them negative."""
    return torch.randperm(below)[:count] - below * (torch.arange(count) % 2)


LAYOUTS = {
    "rows": (lambda i, j: i, (3, 6, 7, 9)),
    "gap": (lambda i, j: (ALL, i), (5, 3, 7, 9)),
    "last axis": (lambda i, j: (..., i), (5, 6, 7, 3)),
    "adjacent": (lambda i, j: (ALL, i, j), (5, 3, 9)),
    "adjacent last": (lambda i, j: (..., i, j), (5, 6, 3)),
    "separated": (lambda i, j: (ALL, i, ALL, j), (3, 5, 7)),
    "separated rows": (lambda i, j: (i, ALL, j), (3, 6, 9)),
    "broadcast indices": (lambda i, j: (ALL, i[:, None], j), (5, 3, 3, 9)),
    "broadcast values": (lambda i, j: (..., i), (3,)),
    "values with leading ones": (lambda i, j: i, (1, 1, 3, 1, 1, 9)),
    "scalar": (lambda i, j: (ALL, i), ()),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.sample(6)
def test_layouts(name):
    key, shape = LAYOUTS[name]
    check(
        assign(key),
        [
            (
                rand(5, 6, 7, 9),
                rand(*shape),
                torch.tensor([2, -1, 0]),
                torch.tensor([-2, 3, 1]).int(),
            )
        ],
        ours="index_put",
    )


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16], ids=str
)
@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.sample(5)
def test_dtypes(dtype, width):
    sample = (rand(2, 9, width, dtype=dtype), distinct(4, 9), rand(2, 4, width, dtype=dtype))
    edges = ["_to_copy"] * (dtype == torch.uint8 and not upstream.binds_uint8(None))
    check(
        lambda x, i, v: torch.ops.aten.index_put(x, [None, i], v),
        [sample],
        ours="index_put",
        pytorch=edges,
    )


@pytest.mark.parametrize("width", [2, 16])
def test_dynamic_indexed_and_free_axes(width):
    samples = [
        (rand(b, n, width), rand(b, k, width), distinct(k, n))
        for b, n, k in ((3, 9, 4), (1, 5, 1), (6, 30, 30))
    ]
    b, n, k = dim("b", 1), dim("n"), dim("k", 1)
    check(
        assign(lambda i: (ALL, i)), samples, [{0: b, 1: n}, {0: b, 1: k}, {0: k}], ours="index_put"
    )


def test_whole_rows_are_scattered():
    check(assign(lambda i: i), [(rand(64, 32), rand(8, 32), distinct(8, 64))], ours="index_put")
    assert len(seen.of_kind("SCATTER")) == 1
    assert not seen.of_kind("FILL"), "no coordinates are made for the free axis"


def test_no_indices():
    check(assign(lambda i: i), [(rand(4, 3), rand(0, 3), torch.zeros(0).long())], ours="index_put")


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("width", [1, 16])
def test_a_write_out_of_range_is_dropped(accumulate, width):
    def model(x, i, v):
        return torch.ops.aten.index_put(x, [None, i], v, accumulate)

    x, v = torch.zeros(2, 4, width), torch.ones(2, 4, width)
    compiled = compile_model(model, (x, torch.arange(4), v))
    result = compiled(*on_device((x, torch.tensor([4, -5, 2**32 + 1, 2]), v)))
    assert result[..., 0].tolist() == [[0, 0, 1, 0]] * 2


@pytest.mark.parametrize(("axis", "rank"), [(0, 1), (0, 3), (1, 1), (1, 2), (2, 1)])
def test_mask_with_one_value_for_all(axis, rank):
    samples = [
        (x, rand(*x.shape[axis + rank :]), mask)
        for x in (rand(3, 5, 4), rand(3, 9, 4))
        for mask in masks(*x.shape[axis : axis + rank])
    ]
    n = dim()
    dynamic = [
        {1: n},
        {0: n} if axis + rank == 1 else None,
        {1 - axis: n} if axis <= 1 < axis + rank else None,
    ]
    check(assign(lambda mask: (*[ALL] * axis, mask)), samples, dynamic, ours="index_put")


@pytest.mark.parametrize("accumulate", [False, True])
def test_mask_with_a_list_of_values(accumulate):
    chosen = [*masks(4, 5)[:2], torch.arange(20).view(4, 5) == 7]
    samples = [(rand(2, 4, 5, 3), mask, rand(2, int(mask.sum()), 3)) for mask in chosen]
    check(
        lambda x, mask, v: torch.ops.aten.index_put(x, [None, mask], v, accumulate),
        samples,
        [None, None, {1: dim("count", 1, 20)}],
        ours="index_put",
    )


def test_mask_that_is_all_false_with_no_values():
    check(
        assign(lambda mask: mask),
        [(rand(4, 3), rand(0, 3), torch.zeros(4).bool())],
        ours="index_put",
    )


def test_mask_beside_an_index_runs_in_pytorch():
    sample = (rand(4, 5), rand(2), torch.tensor([True, False, True, False]), distinct(2, 5))
    check(assign(lambda mask, i: (mask, i)), [sample], pytorch=["index_put"])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float16, torch.bool], ids=str)
def test_accumulate_repeated_indices(dtype):
    samples = [
        (rand(7, 3, dtype=dtype), torch.randint(-7, 7, (k,)), rand(k, 3, dtype=dtype))
        for k in (9, 1, 65, 512)
    ]
    samples.append((samples[0][0], torch.zeros(512).long(), samples[-1][2]))
    k = dim("k", 1, 512)
    check(
        lambda x, i, v: x.index_put((i,), v, True),
        samples,
        [None, {0: k}, {0: k}],
        ours="index_put",
    )


def test_index_add_keeps_inf_and_nan_in_their_rows():
    values = torch.tensor([[1, torch.inf, 2, torch.nan, 3]] * 2)
    sample = (torch.zeros(2, 4), torch.tensor([0, 1, 0, 2, 3]), values)
    compiled = check(lambda x, i, v: x.index_add(1, i, v, alpha=2), [sample], ours="index_put")
    assert compiled(*on_device(sample))[0, ::3].tolist() == [6, 6]


@pytest.mark.parametrize(
    ("count", "where"), [(4096, {"ours": "index_put"}), (4097, {"pytorch": ["index_put"]})]
)
def test_accumulate_limit(count, where):
    sample = (
        rand(9, dtype=torch.int64),
        torch.randint(9, (count,)),
        rand(count, dtype=torch.int64),
    )
    check(lambda x, i, v: x.index_add(0, i, v), [sample], **where)


def add_rows(x, i, v):
    return (x * 2).index_add(0, i, v)


def rows_to_add(count, width=512):
    return rand(9, width), torch.randint(9, (count,)), rand(count, width)


def test_many_values_are_accumulated_by_pytorch():
    check(add_rows, [rows_to_add(512)], ours="index_put")
    check(add_rows, [rows_to_add(513)], pytorch=["index_put"])
    count = {0: dim("n", 2, 4096)}
    check(add_rows, [rows_to_add(4, 1024)], [None, count, count], pytorch=["index_put"])


def test_but_not_where_an_engine_must_hold_them():
    check(add_rows, [rows_to_add(513)], ours="index_put", require_full_compilation=True)


def test_accumulate_up_to_the_limit_over_two_dynamic_axes():
    samples = [
        (rand(9, 9), torch.randint(9, s), torch.randint(9, s), rand(*s).round())
        for s in ((3, 4), (1, 1), (64, 64))
    ]
    both = {0: dim("a", 1), 1: dim("b", 1)}
    check(
        lambda x, i, j, v: x.index_put((i, j), v, True),
        samples,
        [None, both, both, both],
        ours="index_put",
    )


@pytest.mark.parametrize("count", [12, 2000], ids=["tuned for few", "tuned for many"])
def test_far_more_indices_than_places(count):
    """The last indices are the only ones that name their places."""

    def sample(size, n):
        index = torch.zeros(n, dtype=torch.int64)
        index[-3:] = torch.tensor([1, size - 1, 2])[:n]
        return rand(size, 32).round(), index, rand(size, 32).round()[index]

    def model(x, index, values):
        return (
            x.index_put((index,), values),
            x.index_put((index,), values, True),
            torch.ops.aten.index_put(x.t(), [None, index], values.t()),
            x[:, 0].index_fill(0, index, 7),
            x.scatter(0, index[:, None].expand_as(values), values),
        )

    samples = [sample(*sizes) for sizes in ((20, count), (9, 3000), (9, 10), (9, 9), (40, 3))]
    n = {0: dim("n", 2, 3000)}
    check(model, samples, [{0: dim("size", 4, 64)}, n, n], ours="index_put scatter")


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool], ids=str)
def test_more_indices_than_rows_behind_free_axes(dtype):
    def sample(batch, size, n):
        index = torch.randint(-size, size, (n,))
        rows = rand(batch, 2, size, 16, dtype=dtype)
        return rand(batch, 2, size, 16, dtype=dtype), index, rows[:, :, index]

    samples = [sample(*sizes) for sizes in ((3, 20, 6), (2, 4, 64), (5, 9, 9), (2, 40, 2))]
    batch, n = dim("batch", 2, 8), dim("n")
    check(
        lambda x, index, values: assigned(x, (ALL, ALL, index), values),
        samples,
        [{0: batch, 2: dim("size")}, {0: n}, {0: batch, 2: n}],
        ours="index_put",
    )


def test_index_fill_of_a_strided_tensor():
    def model(x, index):
        return x.t().index_fill(-1, index, 7), x[:, 0].index_fill(0, index[0], x[0, 1])

    check(model, [(rand(5, 4), torch.tensor([3, 1]))], ours="index_put")


@pytest.mark.parametrize("loaded", [False, True])
def test_upstreams_plugin_keeps_what_it_does_right(loaded):
    """The plugin is in the C++ runtime for standard TensorRT, so only the choice is tested."""
    if not upstream.has("plugin_is_loaded"):
        pytest.skip("the plugin came with 2.12")
    x, i = rand(4, 4), torch.tensor([0, 0, 1, 2])

    def model(x, i):
        return [
            torch.ops.aten.index_put(t, key, t, True)
            for t, key in ((x, [i]), (x, [None, i]), (x.long(), [i]))
        ]

    nodes = export(as_module(model), on_device((x, i))).graph.find_nodes(
        op="call_function", target=torch.ops.aten.index_put.default
    )
    with Edits() as edits:
        edits.intercept(upstream.hook("plugin_is_loaded"), lambda inner: loaded)
        assert list(map(converts_by_stock, nodes)) == [loaded, False, False]
