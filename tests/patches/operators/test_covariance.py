import pytest
import torch
from support.harness import check, compile_model, dim, export, on_device, rand
from support.saving import reloaded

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


@pytest.mark.parametrize("frontend", ["top", "torch.compile"])
def test_invalid_weights_raise_as_in_eager(frontend):
    def model(x, counts, shares):
        return x.cov(fweights=counts, aweights=shares)

    x, counts, shares = on_device((rand(3, 4), torch.tensor([1, 3, 0, 2]), torch.rand(4) + 0.1))
    compiled = check(model, [(x, counts, shares)], frontend=frontend, atol=1e-5)
    for said, weights in {
        "fweights cannot be negative": (counts - 1, shares),
        "aweights cannot be negative": (counts, shares - shares[0] - 0.01),
        "weights sum to zero": (counts * 0, shares),
    }.items():
        for module in (model, compiled, *([reloaded(compiled)] if frontend == "top" else [])):
            with pytest.raises(RuntimeError, match=said):
                module(x, *weights)


@pytest.mark.parametrize("counts", [torch.ones(4), torch.ones(1).long(), torch.ones(1, 4).long()])
def test_weights_of_a_wrong_type_or_shape_are_refused(counts):
    with pytest.raises(RuntimeError, match=r"cov\(\): fweights"):
        compile_model(lambda x, n: x.cov(fweights=n), (rand(3, 4), counts), frontend="top")
