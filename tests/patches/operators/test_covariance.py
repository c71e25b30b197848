import pytest
import torch
from support.harness import check, dim, export, rand

import trt_patches
from trt_patches.patching.case import Function


def test_with_a_dynamic_number_of_observations():
    def model(x):
        return x.cov(), x.corrcoef(), x[0].cov(correction=3), (x * 9).long().cov(correction=0)

    check(model, [(rand(3, n),) for n in (6, 2)], [{1: dim()}], atol=1e-4)


def test_weights():
    def model(x, counts, shares):
        both = x.cov(fweights=counts, aweights=shares)
        return both, x.cov(fweights=counts), x.cov(aweights=shares)

    check(model, [(rand(3, 4), torch.tensor([1, 3, 0, 2]), torch.rand(4) + 0.1)], atol=1e-5)


def test_eager_keeps_its_checks_and_revert_restores_tracing():
    with pytest.raises(RuntimeError, match="negative"):
        torch.cov(rand(2, 2), fweights=torch.tensor([3, -1]))
    export(Function(torch.cov), (rand(2, 3),))
    with trt_patches.disabled(), pytest.raises(RuntimeError):
        export(Function(torch.cov), (rand(2, 3),))
