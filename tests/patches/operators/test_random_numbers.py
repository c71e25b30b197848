import pytest
import torch
from support.harness import DEVICE, compile_model


@pytest.mark.parametrize("draw", [torch.rand, torch.randn, torch.randperm])
def test_each_call_has_pytorchs_next_numbers(draw):
    def model(x):
        return (x + draw(32, device=x.device)) * 2

    x = torch.zeros(32, device=DEVICE)
    results = []
    for run in (compile_model(model, (x,)), model):
        torch.manual_seed(1)
        results.append([run(x), run(x)])
    torch.testing.assert_close(*results)
