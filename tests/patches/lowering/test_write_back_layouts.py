import io

import pytest
import torch
from support.harness import as_module, check, dim, rand

from trt_patches.patches.lowering.write_back.layouts import keep_layouts


def copies(x):
    y = x.mT
    bases = torch.zeros_like(y), torch.ones_like(y) * y, torch.full_like(y, 2)
    bases += (torch.empty_like(y).copy_(y),)
    taken = bases[0].contiguous(), bases[1].reshape(-1), bases[2].flatten(1), bases[3].contiguous()
    taken[0].add_(1)
    taken[1][1:] = 5
    torch.relu_(taken[2].sub_(3))
    torch.neg(y, out=taken[3])
    return [base + y for base in bases], [each * x.sum() for each in taken]


def views(x):
    first, second = torch.zeros_like(x.mT), torch.ones_like(x.mT)
    first.mT.reshape(-1).add_(x.flatten())
    flat = second.mT.view(-1)
    second += x.mT
    return first, flat * 2


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
@pytest.mark.parametrize("model", [copies, views])
def test_a_write_reaches_what_it_does_in_eager(model, frontend):
    check(model, [(rand(2, 3, 4),)], frontend=frontend)


def test_dynamic_sizes_and_a_write_in_a_block():
    def model(x):
        base = torch.zeros_like(x.mT)
        with torch.autocast(x.device.type, enabled=False):
            base.contiguous().add_(x.mT)
        return base + x.mT, views(x)

    check(model, [(rand(2, n, 4),) for n in (3, 5)], [{1: dim()}])


def test_a_loaded_program():
    x, file = rand(2, 3, 4), io.BytesIO()
    torch.export.save(torch.export.export(as_module(views).cpu(), (x.cpu(),)), file)
    program = torch.export.load(file)
    assert keep_layouts(program.graph_module)
    program.validate()


def test_writes_that_come_first_change_nothing():
    def model(x):
        return torch.zeros_like(x.mT).add_(x.mT).reshape(-1), (x.mT * 2).contiguous()

    assert not keep_layouts(torch.export.export(as_module(model), (rand(2, 3, 4),)).graph_module)
