import pytest
from support.harness import GPU, check, compile_model, dim, is_applied, rand
from support.plans import confuses_two_kernels
from torch import nn

import trt_patches
from trt_patches import upstream

pytestmark = pytest.mark.skipif(not is_applied("operand_order"), reason="not needed here")


class Blocks(nn.Module):
    """Sums in both orders, the last of two convolutions."""

    def __init__(self):
        super().__init__()
        widths = [(64, 64)] * 4 + [(64, 4), (4, 64), (64, 64)]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(*pair, 1, bias=False), nn.BatchNorm2d(pair[1])).half()
            for pair in widths
        )

    def forward(self, x):
        first, left, right, shortcut, narrow, widen, last = self.layers
        x = first(x).relu()
        x = (x + left(x)).relu()
        x = (right(x) + x).relu()
        return last((widen(narrow(x).relu()) + shortcut(x)).relu())


SAMPLES = [(rand(n, 64, 8, 8).half(),) for n in (3, 1, 4, 3)]
BATCH = ({0: dim("batch", 1, 4)},)


def test_every_size_is_right():
    assert not confuses_two_kernels(check(Blocks(), SAMPLES, BATCH))


@pytest.mark.skipif(GPU, reason="there `check` shows the wrong values")
@pytest.mark.skipif(not upstream.tensorrt_at_least("11.2"), reason="its program reads otherwise")
def test_tensorrt_confuses_them_otherwise():
    trt_patches.apply(skip="operand_order")
    assert confuses_two_kernels(compile_model(Blocks(), SAMPLES[0], BATCH))


def test_static_engines_are_left_alone():
    assert "operand_order" not in check(Blocks(), SAMPLES[:1]).meta["trt_patches"]["changed_by"]
