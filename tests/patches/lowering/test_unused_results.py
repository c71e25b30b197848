import pytest
import torch
from support.harness import check, rand
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.register_buffer("total", torch.zeros(3))

    @torch.no_grad()
    def forward(self, x):
        logits = self.head(x).to(torch.float32)
        logits.softmax(-1).argmax()
        self.total.add_(logits.sum(0))
        return logits


@pytest.mark.parametrize("frontend", ["dynamo", "top"])
def test_what_is_dropped_goes_and_what_is_written_stays(frontend):
    compiled = check(Classifier(), [(rand(5, 4),), (rand(5, 4),)], frontend=frontend, atol=1e-5)
    assert "unused_results" in compiled.meta["trt_patches"]["changed_by"]
