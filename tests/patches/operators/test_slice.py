import pytest
from support.harness import check, loose, rand, upstream
from support.samples import GRIDS

import trt_patches
from trt_patches.patching.edits import Edits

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
@pytest.mark.sample(6)
def test_slice(name):
    check(lambda x: SLICES[name](x) * 2, GRIDS, [{0: loose(2, 8), 1: loose(9, 33)}], ours="slice")


@pytest.fixture
def _profiles_from_1():
    """Wider than the range that export accepts for the traced branch."""

    def widen(inner, module, inputs, **options):
        for spec in inputs:
            if isinstance(spec.shape, dict):
                ends = zip(spec.shape["min_shape"], spec.shape["max_shape"], strict=True)
                spec.shape["min_shape"] = tuple(low if low == high else 1 for low, high in ends)
        return inner(module, inputs, **options)

    trt_patches.apply(skip="input_checks")
    with Edits() as edits:
        edits.intercept(upstream.hook("convert_module"), widen)
        yield


@pytest.mark.usefixtures("_profiles_from_1")
def test_slice_clamps_where_the_profile_is_wider_than_the_traced_branch():
    samples = [(rand(n),) for n in (10, 3, 1, 8)]
    check(lambda x: (x[-4:] * 2, x[:8] * 2), samples, [{0: loose(9, 16)}], ours="slice")


@pytest.mark.usefixtures("_profiles_from_1")
def test_slice_start_that_is_minus_zero_at_run_time():
    samples = [(rand(20), rand(n)) for n in (5, 2)]
    check(lambda x, y: x[-(y.shape[0] - 2) :] * 2, samples, [None, {0: loose(4, 10)}], ours="slice")


def test_a_position_that_depends_on_a_size():
    def model(x):
        n = x.shape[0]
        return x[n // 2] + x[1 - n], x[:, 0][n - 2] * 2

    check(model, [(rand(n, 3),) for n in (10, 17)], [{0: loose(4)}])
