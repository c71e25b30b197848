import torch
from support.harness import check, dim, rand


def test_flip_and_broadcast_of_empty_tensors():
    def model(x, y):
        return torch.cat([x.flip(1) * x[0], y.flip(0)], 1)

    samples = [(rand(n, 0), rand(n, 3)) for n in (4, 7)]
    check(model, samples, [{0: dim()}] * 2, ours="flip")


def test_a_reshape_that_moves_an_axis_of_size_zero():
    def model(x):
        return (x[2:] * 2).reshape(1, x.shape[0] - 2, 8) + 1

    check(model, [(rand(n, 8),) for n in (6, 2)], [{0: torch.export.Dim.DYNAMIC(max=32)}])
