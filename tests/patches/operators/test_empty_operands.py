import torch
from support.harness import check, dim, rand


def test_flip_and_broadcast_of_empty_tensors():
    def model(x, y):
        return torch.cat([x.flip(1) * x[0], y.flip(0)], 1)

    samples = [(rand(n, 0), rand(n, 3)) for n in (4, 7)]
    check(model, samples, [{0: dim()}] * 2, ours="flip")
