import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand
from torch import nn

MODES = ("sum", "mean", "max")


def ids(*shape):
    return torch.randint(0, 4, shape)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sample(3)
def test_a_matrix_of_indices_with_padding(mode, trained):
    bag = nn.EmbeddingBag(4, 8, mode=mode, padding_idx=1).requires_grad_(trained)
    bag.weight.data[1] = math.inf
    samples = [(ids(3, 5),), (torch.ones(1, 4, dtype=torch.int64),), (ids(64, 1),)]
    check(bag, samples, [{0: dim("bags", 1, 4096), 1: dim("length", 1, 4096)}])


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sample(3)
def test_ragged_and_empty_bags(mode, last):
    bag = nn.EmbeddingBag(4, 8, mode=mode, include_last_offset=last, padding_idx=-1)
    samples = [
        (ids(offsets[-1]), torch.tensor(offsets if last else offsets[:-1]))
        for offsets in ([0, 2, 2, 7], [0, 0, 1, 9, 9], [0, 3, 4])
    ]
    check(bag, samples, [{0: dim("count")}, {0: dim("bags", 2 + last)}])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weighted_bags_with_narrow_indices(dtype):
    def model(table, i, scales, offsets):
        even = F.embedding_bag(i, table, mode="sum", per_sample_weights=scales)
        flat = {"mode": "sum", "per_sample_weights": scales.flatten()}
        return even, F.embedding_bag(i.flatten(), table, offsets, **flat)

    offsets = torch.tensor([0, 5], dtype=torch.int32)
    check(model, [(rand(4, 8, dtype=dtype), ids(3, 4).int(), rand(3, 4, dtype=dtype), offsets)])


def test_a_last_bag_that_is_shorter():
    def model(table, i):
        return F.embedding_bag(i, table, torch.arange(0, i.shape[0], 3, device=i.device))

    check(model, [(rand(4, 8), ids(7))])


def test_many_ragged_bags_run_in_pytorch():
    def model(table, i, offsets):
        return F.embedding_bag(i, table * 2, offsets)

    sample = rand(4, 64), ids(4096), torch.arange(0, 4096, 8)
    check(model, [sample], pytorch=["_embedding_bag_forward_only"])
