import torch
from support.harness import DEVICE, check, if_patched
from support.samples import BOTH, GRIDS


def test_cat_onto_an_empty_cache():
    check(
        lambda x: torch.cat([torch.tensor([], device=DEVICE), x * 2], -2),
        GRIDS,
        BOTH,
        ours=if_patched("cat"),
    )
