import torch
from support.harness import DEVICE, check, dim, rand


def test_either_may_be_the_greater():
    def model(x):
        return torch.arange(torch.sym_min(*x.shape), torch.sym_max(*x.shape) + 2, device=DEVICE)

    compiled = check(model, [(rand(*s),) for s in ((3, 7), (9, 4))], [{0: dim("b"), 1: dim()}])
    assert len(list(compiled.children())) == 1
