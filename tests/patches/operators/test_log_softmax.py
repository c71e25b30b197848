import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand
from support.samples import FLOATS


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_logits_that_are_far_apart(dtype):
    def model(x):
        return x.log_softmax(-1), x.log_softmax(0, dtype=torch.float32), x[0, 1].log_softmax(0)

    samples = [(rand(n, 50, dtype=dtype) * 100,) for n in (3, 9)]
    samples[1][0][2, 2:9] = -torch.inf
    check(model, samples, [{0: dim()}], ours="_log_softmax")


def test_cross_entropy():
    sample = rand(4, 50) * 100, torch.arange(4)
    check(lambda x, y: F.cross_entropy(x, y, reduction="none"), [sample], ours="_log_softmax")
