import pytest
import torch.nn.functional as F
from support.harness import check, dim, rand


@pytest.mark.parametrize(
    "use", [lambda x: F.max_pool2d(x, 1, 2), lambda x: x[:, :1].squeeze(1)], ids=["pool", "squeeze"]
)
def test_a_size_written_as_minus_one(use):
    def model(ids, x):
        return use(x.view(*ids.shape, -1, 2).permute(0, 2, 1, 3))

    samples = [(rand(*sizes), rand(*sizes, 6)) for sizes in ((2, 7), (5, 9))]
    check(model, samples, [{0: dim("b"), 1: dim("n", 4)}] * 2)


def test_under_torch_compile():
    """Which converts under a fake mode, where the new shape still needs a real constant."""

    def model(x):
        return F.max_pool2d(x.view(x.shape[0], -1, 2, 2), 2)

    check(model, [(rand(n, 12),) for n in (2, 5, 7)], frontend="torch.compile")
