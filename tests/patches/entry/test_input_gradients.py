import pytest
import torch
from support.harness import DEVICE, as_module, compile_model, rand, seen

from trt_patches import PatchWarning


@pytest.mark.parametrize("is_asked_for", [True, False])
def test_only_the_gradient_of_an_input_takes_a_graph_out_of_its_engine(is_asked_for, recwarn):
    linear, x = as_module(torch.nn.Linear(4, 4)), rand(2, 4).to(DEVICE)
    compiled = compile_model(torch.sin, (), frontend="torch.compile")
    with torch.enable_grad():
        got, want = (f(linear(x.requires_grad_(is_asked_for))) for f in (compiled, torch.sin))
        torch.testing.assert_close(got, want)
        if is_asked_for:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    assert any(w.category is PatchWarning for w in recwarn) == is_asked_for
    assert bool(seen.settings) != is_asked_for
