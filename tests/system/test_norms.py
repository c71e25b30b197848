"""Layer, group and RMS norm over widths, magnitudes and offsets. The faults are in kernels."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand, seen
from support.samples import affine
from torch import nn

WIDTHS = [8, 768, 4096, 16384, 32768, 65536, 2**20]
SPREADS = [(1, 0), (1e-3, 0), (100, 0), (1e4, 0), (4, 2000), (100, 3e4)]  # deviation and mean
NORMS = {
    "layer": lambda n, scaled: (nn.LayerNorm(n, elementwise_affine=scaled), (n,)),
    "two axes": lambda n, scaled: (
        nn.LayerNorm((4, n // 4), elementwise_affine=scaled),
        (4, n // 4),
    ),
    "group": lambda n, scaled: (nn.GroupNorm(2, 8, affine=scaled), (8, n // 4)),
    "rms": lambda n, scaled: (nn.RMSNorm(n, 1e-6, scaled), (n,)),
}


class Both(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.norms = nn.ModuleList(
            affine(NORMS[kind](width, scaled)[0]) for scaled in (False, True)
        )

    def forward(self, x):
        return [norm(x) for norm in self.norms]


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", NORMS)
def test_half_precision_norms_are_as_exact_as_eager(kind, width, dtype, dynamic):
    shape, model = NORMS[kind](width, False)[1], Both(kind, width).to(dtype)
    samples = [((rand(4, *shape) * s + mean).clamp(-6e4, 6e4).to(dtype),) for s, mean in SPREADS]
    check(model, samples, [{0: dim("n", 2, 8)}] if dynamic else None)


def test_a_wide_half_layer_norm_works_in_float32():
    check(lambda x: F.layer_norm(x, [65536]), [((rand(4, 65536) * 1e4).half(),)])
    assert seen.of_kind("NORMALIZATION")[0].inputs == [torch.float32] * 3
