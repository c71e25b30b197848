from support.harness import check, if_patched
from support.samples import BOTH, GRIDS


def test_gather():
    def model(x):
        return x.gather(1, (x[:, :3, :2] > 0).long() * 5)

    check(model, GRIDS, BOTH, ours=if_patched("gather"))
