import pytest
import torch
import torch.nn.functional as F
from support.harness import check, dim, rand, upstream

MODELS = {
    "rearranged": lambda x: F.pad(x[1:, :, [2, 1, 0]].permute(2, 0, 1).flip(2), (1, 1), value=9),
    "wrapping": lambda x: (x * 3 + 200 - x.flip(0)) // 2,
    "negated": lambda x: (-x, ~x),
    "reduced": lambda x: (x.sum(0), x.amax(1), *x.min(2), x.cumsum(1), x.any(0)),
    "compared": lambda x: torch.where(x > 100, x, 7),
    "from floats": lambda x: (x / 2).to(torch.uint8).transpose(0, 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_bytes_stay_in_the_engine(name):
    samples = [(rand(n, 8, 3, dtype=torch.uint8),) for n in (7, 4)]
    edges = [] if upstream.binds_uint8(None) else ["_to_copy"]
    check(MODELS[name], samples, [{0: dim("n", 4)}], pytorch=edges)


def test_a_write_to_bytes():
    def model(x):
        x[1] += 200
        return x.float()

    edges = [] if upstream.binds_uint8(None) else ["_to_copy"]
    check(model, [(rand(3, 4, dtype=torch.uint8),)], pytorch=edges)
