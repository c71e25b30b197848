import pytest
import torch
from support.harness import check, rand


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_several_checks_beside_a_write(dynamic):
    def model(x, total):
        square = x.T @ x + torch.eye(3, device=x.device)
        total += torch.linalg.solve(square, x[0])
        return x @ torch.linalg.inv(square), torch.linalg.cholesky(square) * 2

    samples = [(rand(n, 3), rand(3)) for n in (5, 7 if dynamic else 5)]
    check(model, samples, dynamic, frontend="torch.compile", pytorch=None, atol=1e-4)
