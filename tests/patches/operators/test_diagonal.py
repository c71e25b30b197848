import torch
from support.harness import check, dim, rand


def test_offsets_and_einsum():
    def model(x):
        return x.diagonal(1, 2, 0), x.diagonal(-2, 0, 2), torch.einsum("iji->j", x)

    n = dim("n", 5)
    check(model, [(rand(n, 3, n).round(),) for n in (6, 9)], [{0: n, 2: n}], ours="diagonal")
