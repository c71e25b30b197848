import pytest
import torch
from support.harness import check, if_patched, rand
from support.samples import BOTH, GRIDS
from torch.export import Dim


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
