"""A dynamic engine is tuned for one size, and must be right far from it, in both directions."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, assigned, check, loose, rand


def positions(x):
    return torch.arange(x.shape[0], device=DEVICE)


MODELS = {
    "scans": lambda x, table: (x.cumsum(0), x.cumsum(1), x.long().flatten().cumsum(0)),
    "norms": lambda x, table: (F.layer_norm(x, x.shape[1:]), F.layer_norm(x.half(), x.shape)),
    "reads": lambda x, table: (
        table.gather(0, x.long().abs()),
        table[positions(x) % 8, -1 - positions(x) % 5],
        x[1::3, -2:].repeat(2, 1),
        table[:1].expand(x.shape[0], -1) + x,
    ),
    "masks": lambda x, table: (assigned(x, x > 0, 9), x.masked_scatter(x > 0, x.flip(0))),
    "writes": lambda x, table: (
        assigned(x, slice(1, None, 2), x[1::2] * 2),
        x.index_copy(0, positions(x).flip(0), x),
        x.index_put((positions(x)[:2] * -1,), table[:2]),
        table.index_add(0, positions(x) // 400, x),
        table.scatter(0, positions(x)[:, None] // 400, 1),
    ),
}


@pytest.mark.parametrize("lengths", [(8, 3000, 5), (3000, 5, 777)], ids=["small", "large"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample(4)
def test_far_from_the_tuned_size(name, lengths):
    samples = [(rand(n, 16).round(), rand(8, 16).round()) for n in lengths]
    check(MODELS[name], samples, [{0: loose(4, 3000)}, None])
