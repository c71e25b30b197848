"""slice, expand, repeat, arange, gather and cat"""

import pytest
import torch
from support.harness import DEVICE, check, dim, if_patched, rand, seen, upstream
from torch.export import Dim

import trt_patches
from benchmarks.contenders import measure
from benchmarks.operators import workloads
from trt_patches.patching.edits import Edits

GRIDS = [(rand(b, n, 4),) for b, n in ((3, 12), (2, 9), (8, 33))]
BOTH = [{0: dim("b", 2, 8), 1: dim("n", 9, 33)}]
SLICES = {
    "last": lambda x: x[:, -1:],
    "both axes": lambda x: x[1:, -5:-2],
    "beyond both ends": lambda x: x[:, -100:100:3],
    "step": lambda x: x[:, 1::2, ::3],
    "symbolic": lambda x: x[:, x.shape[0] : x.shape[1] - 1],
    "negative symbolic": lambda x: x[:, -x.shape[0] :],
    "half": lambda x: x[:, x.shape[1] // 2 :],
    "empty": lambda x: x[:, 5:2],
    "empty by clamping": lambda x: x[:, 50:],
    "huge step": lambda x: x[:, 2 :: 2**40],
}


@pytest.mark.parametrize("name", SLICES)
def test_slice(name):
    check(lambda x: SLICES[name](x) * 2, GRIDS, BOTH, ours="slice")


@pytest.fixture
def _profiles_from_1():
    """Wider than the range that export accepts for the traced branch."""

    def widen(inner, module, inputs, **options):
        for spec in inputs:
            if isinstance(spec.shape, dict):
                ends = zip(spec.shape["min_shape"], spec.shape["max_shape"], strict=True)
                spec.shape["min_shape"] = tuple(low if low == high else 1 for low, high in ends)
        return inner(module, inputs, **options)

    with Edits() as edits:
        edits.intercept(upstream.hook("convert_module"), widen)
        yield


@pytest.mark.usefixtures("_profiles_from_1")
def test_slice_clamps_where_the_profile_is_wider_than_the_traced_branch():
    samples = [(rand(n),) for n in (10, 3, 1, 8)]
    check(lambda x: (x[-4:] * 2, x[:8] * 2), samples, [{0: dim("n", 9, 16)}], ours="slice")


@pytest.mark.usefixtures("_profiles_from_1")
def test_slice_start_that_is_minus_zero_at_run_time():
    samples = [(rand(20), rand(n)) for n in (5, 2)]
    check(
        lambda x, y: x[-(y.shape[0] - 2) :] * 2, samples, [None, {0: dim("n", 4, 10)}], ours="slice"
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16], ids=str)
def test_expand(dtype):
    def model(x):
        return x[:, :1].expand(x.shape[1], -1, x.shape[0], 4).clone()

    check(model, [(x.to(dtype),) for (x,) in GRIDS], BOTH, ours=if_patched("expand"))


def test_expand_of_a_size_that_is_1_only_at_run_time():
    def model(x, y):
        return x[::2].expand(y[::3].shape[0], 4) * 2

    samples = [(rand(a, 4), rand(b)) for a, b in ((6, 9), (2, 15))]
    check(model, samples, [{0: Dim.DYNAMIC}] * 2, ours=if_patched("expand"))


def test_repeat():
    def model(x):
        return x.repeat(2, 1, x.shape[0], 3), x[:1].repeat(x.shape[1], 2, 1)

    check(model, GRIDS, BOTH, ours=if_patched("repeat"))


RANGES = {
    "rounds up": lambda n, b: (0, n, 4),
    "negative step": lambda n, b: (n - 1, -1, -2),
    "both symbolic": lambda n, b: (b, b + n),
    "symbolic step": lambda n, b: (0, 100, n),
    "fractional": lambda n, b: (0.5, n, 0.25),
    "negative fraction": lambda n, b: (n, 0, -1.5),
    "beyond int32": lambda n, b: (2**62, 2**62 + n),
    "large steps": lambda n, b: (0, n * 2**40, 2**40),
}


@pytest.mark.parametrize("name", RANGES)
def test_arange(name):
    check(
        lambda x: torch.arange(*RANGES[name](x.shape[1], x.shape[0]), device=DEVICE),
        GRIDS,
        BOTH,
        ours="arange",
    )


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int32], ids=str
)
def test_arange_dtype(dtype):
    samples = [(rand(n),) for n in (7, 3000)]
    check(
        lambda x: torch.arange(x.shape[0], dtype=dtype, device=DEVICE),
        samples,
        [{0: dim("n", 2, 3000)}],
        ours="arange",
    )


@pytest.mark.parametrize("step", [0.1, 0.7])
def test_arange_length_is_pytorchs_where_float64_rounds(step):
    samples = [(rand(n),) for n in (3, 7, 21, 42)]
    check(
        lambda x: torch.arange(0, x.shape[0], step, device=DEVICE),
        samples,
        [{0: dim()}],
        pytorch=None,
    )


def test_arange_to_a_float_that_depends_on_a_size():
    samples = [(rand(n),) for n in (7, 30)]
    check(
        lambda x: torch.arange(x.shape[0] * 0.1, device=DEVICE) + x[0],
        samples,
        [{0: dim()}],
        pytorch=["arange"],
    )


def test_gather():
    def model(x):
        return x.gather(1, (x[:, :3, :2] > 0).long() * 5)

    check(model, GRIDS, BOTH, ours=if_patched("gather"))


def test_cat_onto_an_empty_cache():
    check(
        lambda x: torch.cat([torch.tensor([], device=DEVICE), x * 2], -2),
        GRIDS,
        BOTH,
        ours=if_patched("cat"),
    )


def test_outputs_that_repeat_or_are_inputs():
    def model(x):
        y = x * 2
        return y, y.clone(), x.clone(), x[:], y.argmax(-1)

    check(model, GRIDS, BOTH)


def test_clone_and_cast_next_to_an_operator_in_pytorch():
    def model(x):
        return (x.cumprod(0).clone().half() * 2).clone().float().cumprod(0)

    check(model, [(torch.full((3, 4), 0.5),)], pytorch=["cumprod"])


def test_float64_runs_in_pytorch_unless_truncated():
    check(lambda x: x.cumsum(0), [(rand(5).double(),)], pytorch=["cumsum"])


def test_require_full_compilation_keeps_nested_outputs():
    compiled = check(
        lambda x: {"a": [x * 2], "b": x.cumsum(0)}, [(rand(4),)], require_full_compilation=True
    )
    assert list(compiled(rand(4).to(DEVICE))) == ["a", "b"]


@pytest.mark.parametrize("patched", [True, False])
def test_tables_expanded_over_a_large_grid_are_selected_from(patched):
    def model(rows, columns):
        grid = (rows.shape[0], columns.shape[0], -1)
        a, b = rows[:, None].expand(grid), (columns * 2)[None].expand(grid)
        return torch.cat([a, b, a], -1), torch.cat([a, (rows + 1)[:, None].expand(grid)], 2)

    samples = [(rand(m, 40), rand(n, 24)) for m, n in ((200, 150), (2, 7))]
    samples[1][0][0, :2] = torch.tensor([torch.inf, torch.nan])
    trt_patches.apply(skip=() if patched else "grid_tables")
    check(model, samples, [{0: dim("m", 2, 256)}, {0: dim("n", 2, 256)}])
    assert len(seen.of_kind("SCATTER")) == 2 * patched


@pytest.mark.gpu
def test_stock_is_slow_on_tables_expanded_over_a_grid():
    [rotary] = [w for w in workloads() if w.group == "ops" and "rotary" in w.name]
    stock, patched = (measure(rotary.make(), name) for name in ("stock", "patched"))
    assert patched["correct"]
    assert not stock["correct"] or stock["kernel_us"] > 1.3 * patched["kernel_us"]


def test_flip_and_broadcast_of_empty_tensors():
    def model(x, y):
        return torch.cat([x.flip(1) * x[0], y.flip(0)], 1)

    samples = [(rand(n, 0), rand(n, 3)) for n in (4, 7)]
    check(model, samples, [{0: dim()}] * 2, ours="flip")


def test_sort_along_the_default_axis_and_of_a_scalar():
    check(lambda x: tuple(x.sort()), [(rand(n, 5),) for n in (3, 8)], [{0: dim()}])
    check(lambda x: x.sum().sort().values * 2, [(rand(3, dtype=torch.int64),)], pytorch=["sort"])
