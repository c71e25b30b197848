import pytest
import torch
from support.harness import DEVICE, check, dim, loose, rand
from support.samples import BOTH, GRIDS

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
        pytorch=["arange"] if step == 0.7 else [],
    )


def test_arange_to_a_float_that_depends_on_a_size():
    samples = [(rand(n),) for n in (7, 30)]
    check(
        lambda x: torch.arange(x.shape[0] * 0.1, device=DEVICE) + x[0],
        samples,
        [{0: loose()}],
        pytorch=["arange"],
    )
