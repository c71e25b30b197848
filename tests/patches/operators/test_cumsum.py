import re

import pytest
import torch
from support.harness import DEVICE, check, dim, rand, seen, upstream

from trt_patches.patching.edits import Edits

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_promotion_and_accumulation(dtype):
    edges = ["_to_copy"] * (dtype == torch.uint8 and not upstream.binds_uint8(None))
    sample = (rand(64, 300, dtype=dtype),)
    check(lambda x: (x.cumsum(1), x.cumsum(-2)), [sample], ours="cumsum", pytorch=edges)
    scans = seen.of_kind("CUMULATIVE")
    assert {layer.output for layer in scans} == {
        torch.float32 if dtype.is_floating_point else torch.int64
    }


def test_int8():
    held = upstream.does("int8 as plain integers")
    where = {"ours": "cumsum"} if held else {"pytorch": ["cumsum"]}
    check(lambda x: x.cumsum(0), [(rand(40, dtype=torch.int8),)], **where)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([2**53, 1, 1], None, [2**53, 2**53 + 1, 2**53 + 2]),
        ([0.6, 0.6, 1.6], torch.int32, [0, 0, 1]),
        ([1000.2, -1000.0], torch.float16, [1000, 0]),
        ([True, False, True], torch.float32, [1, 1, 2]),
        ([2**31 - 1, 1], torch.int32, [2**31 - 1, -(2**31)]),
    ],
)
def test_known_values(values, dtype, expected):
    x = torch.tensor(values)
    compiled = check(lambda x: x.cumsum(0, dtype=dtype), [(x,)], ours="cumsum")
    assert compiled(x.to(DEVICE)).tolist() == expected


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (0, 3)], ids=str)
def test_scalars_and_empty_tensors(shape):
    check(lambda x: x.cumsum(-1), [(rand(*shape, dtype=torch.int32),)], ours="cumsum")


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 32000), 1),
        ((1, 4099), 1),
        ((9001, 3), 0),
        ((2, 70, 300), 1),
        ((5, 3000), 0),
        ((600_001,), 0),
        ((8, 512), 1),
    ],
    ids=str,
)
def test_every_strategy(shape, axis):
    samples = [(rand(*shape, dtype=torch.int64), torch.rand(shape))]
    check(lambda a, b: (a.cumsum(axis), b.cumsum(axis)), samples, ours="cumsum")


@pytest.mark.parametrize("shape", [(8, 512), (2, 3, 128), (2048,)], ids=str)
def test_small_scans_fused_with_their_neighbours(shape):
    def model(ids, x):
        mask = ids.ne(1).int()
        total = (x - x[..., :1]).cumsum(-1)
        return mask.cumsum(-1) * mask + 1, total - total[..., -1:], x.cumsum(-1).cumsum(-1).amax(-1)

    check(model, [(torch.randint(3, shape), rand(*shape).round())], ours="cumsum")
    assert not seen.of_kind("CUMULATIVE")


def test_a_small_scan_is_not_fused_into_an_embedding():
    def model(ids, table):
        return table[ids.ne(1).cumsum(1) + 1]

    check(model, [(torch.randint(3, (8, 512)), rand(514, 32))], ours="cumsum")
    assert seen.of_kind("CUMULATIVE")


@pytest.mark.parametrize(("axis", "other"), [(1, 3), (0, 3), (0, 300)])
def test_dynamic_length_on_both_sides_of_a_block(axis, other):
    shapes = [(n, other) if axis == 0 else (other, n) for n in (5000, 1, 2047, 2048, 2049, 20000)]
    samples = [(rand(*shape, dtype=torch.int64),) for shape in shapes]
    check(lambda x: x.cumsum(axis), samples, [{axis: dim("n", 1, 20000)}], ours="cumsum")


@pytest.mark.parametrize("shape", [(2, 10000), (3000, 8), (8, 512)], ids=str)
def test_inf_and_nan_reach_only_later_positions(shape):
    x = torch.ones(shape)
    x[0, shape[1] // 2], x[1, -2] = torch.inf, torch.nan
    check(lambda x: x.cumsum(1), [(x,)], ours="cumsum")


def test_half_result_feeds_the_next_operator_in_half():
    check(
        lambda x: (x.cumsum(1) + x).float(), [(torch.ones(2, 4000).half(),)], ours="cumsum", atol=2
    )


def test_refittable_engines_leave_it_to_pytorch_before_rtx_1_7():
    if not upstream.is_rtx() or upstream.tensorrt_at_least("1.7"):
        pytest.skip("this TensorRT takes it")
    check(lambda x: x.cumsum(0), [(rand(5),)], pytorch=["cumsum"], immutable_weights=False)


def test_float64_runs_in_pytorch_unless_truncated():
    check(lambda x: x.cumsum(0), [(rand(5).double(),)], pytorch=["cumsum"])


def test_a_refittable_engine_takes_a_dynamic_length():
    samples = [(rand(n, dtype=torch.int32),) for n in (5, 9)]
    check(lambda x: x.cumsum(0), samples, [{0: dim()}], ours="cumsum", immutable_weights=False)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_wide_range_reserves_no_copies_of_its_largest_size(axis):
    reserved = []

    def listen(inner, logger, severity, message):
        reserved.extend(map(int, re.findall(r"Total Activation Memory: (\d+)", message)))
        return inner(logger, severity, message)

    with Edits() as edits:
        edits.intercept(upstream.hook("logger"), listen)
        sizes = [{0: dim("rows", 1, 256), 1: dim("length", 1, 2**20)}]
        check(lambda x: x.cumsum(axis), [(torch.ones(4, 5000),)], sizes)
    assert max(reserved) < 2**20
