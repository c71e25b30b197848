import pytest
import torch
from support import saving
from support.harness import DEVICE, as_module, compile_model, rand
from torch import nn


class Constants(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(rand(4))

    def forward(self, x):
        return x.sin(), torch.zeros_like(x), self.weight.clone(), (self.weight * 2)[: len(x)]


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile", "loaded"])
def test_a_write_to_a_result_does_not_reach_the_next_call(frontend):
    model, x = as_module(Constants()), rand(3).to(DEVICE)
    compiled = compile_model(model, (x,), frontend=frontend.replace("loaded", "dynamo"))
    compiled = saving.reloaded(compiled) if frontend == "loaded" else compiled
    for _ in range(3):
        torch.testing.assert_close(results := compiled(x), model(x))
        for result in results:
            result.add_(1)
