import pytest
import torch
from support import saving
from support.harness import DEVICE, as_module, check, compile_model, rand
from torch import nn

IN_PYTORCH = {"torch_executed_ops": {"torch.ops.aten.mm.default"}}


class Product(nn.Module):
    """Its weight is too large for 2.15 to fold a transpose of it."""

    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(rand(640, 512).round()), function

    def forward(self, x):
        return self.function(x * 2, self.weight)


FUNCTIONS = {
    "transposed": lambda x, w: torch.mm(x, w.T),
    "three times": lambda x, w: torch.mm(x, w.T.T.T),
    "also read in an engine": lambda x, w: torch.mm(x, view := w.T) + (x[:, :, None] * view).sum(1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorch_holds_the_weight_in_eagers_layout(name):
    model, x = Product(FUNCTIONS[name]), rand(3, 512).round()
    compiled = check(model, [(x,)], pytorch=["mm"], **IN_PYTORCH)
    assert [w.stride() for w in compiled.parameters() if w.dim() == 2] == [(1, 512)]


def test_it_is_saved():
    model, x = as_module(Product(FUNCTIONS["transposed"])), rand(3, 512).round().to(DEVICE)
    loaded = saving.reloaded(compile_model(model, (x,), **IN_PYTORCH))
    torch.testing.assert_close(loaded(x), model(x))


def test_large_experts_stay_out_of_the_engines(monkeypatch):
    for limit in ("_MOST_WEIGHT_BYTES", "_MOST_GATHERED_BYTES", "MAX_VOLUME"):
        monkeypatch.setattr(f"trt_patches.patches.lowering.experts.products.{limit}", 0)

    def experts(x, weight):
        ends = torch.tensor([1, 3], dtype=torch.int32, device=x.device) + (x[0, :2] > 99).int()
        return torch._grouped_mm(x, weight.mT, ends.int()) + 1

    model = Product(experts)
    model.weight = nn.Parameter(rand(2, 640, 512).round())
    model, x = as_module(model.bfloat16()), rand(3, 512).round().to(DEVICE, torch.bfloat16)
    compiled = compile_model(model, (x,))
    torch.testing.assert_close(compiled(x), model(x))
    assert [w.shape for w in compiled.parameters() if w.dim() == 3] == [(2, 512, 640)]
