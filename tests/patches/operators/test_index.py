import torch
from support.harness import DEVICE, check, dim, rand


def test_augmented_assignment_with_negative_indices():
    def model(x, i, j):
        y = x.clone()
        y[i, :, j] += 1
        return y, x[:, i, j[:, None]]

    samples = [(rand(n, 4, 5), torch.tensor([-1, 1]), torch.tensor([2, -5])) for n in (3, 6)]
    check(model, samples, [{0: dim("n", 3)}, None, None], ours="index index_put")


def test_a_constant_scalar_index_beside_a_list():
    """PyTorch records the result of this read as a scalar."""

    def model(x):
        key = [torch.tensor([0, -1], device=DEVICE), torch.tensor(0, device=DEVICE)]
        picked = torch.ops.aten.index(x.flip(0), key)
        return picked, torch.ops.aten.index_put(x, key, picked)

    check(model, [(rand(n, 5),) for n in (3, 4)], [{0: dim()}], ours="index index_put")
