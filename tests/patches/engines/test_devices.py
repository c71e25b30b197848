import pytest
import torch
from support.harness import compile_model, rand

pytestmark = pytest.mark.gpu


def test_results_are_where_eager_has_them():
    def model(x):
        counts = (x > 0).sum(1).to("cpu", torch.int32) + 1
        return x * 2, counts, counts.cummax(0).values, torch.arange(4) * x.shape[0]

    x = rand(4, 8).cuda()
    torch.testing.assert_close(compile_model(model, (x,))(x), model(x))


def test_inputs_that_are_not_contiguous():
    a, b = (rand(1, 512, 1024).bfloat16().cuda().mT for _ in range(2))
    compiled = compile_model(torch.sub, (a.contiguous(), b.contiguous()))
    for _ in range(3):
        assert torch.equal(compiled(a, b), a - b)


def test_a_buffer_that_is_a_permuted_view():
    class Adds(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(256, 512).T)

        def forward(self, x):
            return self.total.add_(x.T) * 2

    model, x = Adds().cuda(), rand(512, 256).cuda().T
    compiled = compile_model(model, (x,))
    for _ in range(3):
        torch.testing.assert_close(compiled(x), model(x))
