import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, check, dim, rand

import trt_patches
from trt_patches import upstream

TABLE = torch.arange(-16, 16, dtype=torch.int8, device=DEVICE).view(8, 4)


@pytest.fixture(autouse=True)
def _without_a_safety_net():
    trt_patches.apply(skip="safety_net")


def test_constants_and_padding():
    def model(x, ids):
        moved = F.embedding(ids, TABLE), TABLE[ids], torch.cat([x, TABLE]), F.pad(x, (1, 1))
        return *moved, x.where(x > 0, TABLE[0]), ids * 2

    check(model, [(rand(3, 4, dtype=torch.int8), torch.tensor([7, 0]))], pytorch=None)


def test_views_and_arithmetic():
    def model(x, scale):
        return torch.cat([x, x], 1).reshape(-1, 2), x * scale * 2

    samples = [(rand(n, 4, dtype=torch.int8), rand(4)) for n in (3, 5)]
    left = None if not upstream.does("int8 as plain integers") else []
    check(model, samples, [{0: dim()}, None], pytorch=left)
