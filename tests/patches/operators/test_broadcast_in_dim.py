import torch
from support.harness import check, dim, rand


def test_new_axes_and_stretched_ones():
    def model(x):
        return torch.ops.prims.broadcast_in_dim(x, [2, x.shape[0], 3, x.shape[0]], [1, 3]) * 2

    check(model, [(rand(n, 1),) for n in (5, 9)], [{0: dim()}], ours="prims")
