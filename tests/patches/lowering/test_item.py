"""`.item()` that torch.compile captures in its graph."""

import pytest
import torch
from support.harness import DEVICE, OPTIONS, check, is_applied, rand, upstream

import trt_patches


@pytest.fixture(autouse=True)
def _captured():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(1))

    def forward(self, x):
        y = x.relu() * self.step.item()
        self.step += 1
        return y


def write(cache, position):
    cache[position.item()] = 7
    return cache.cumsum(0)


def scale(x, factor):
    return x.relu() * factor.item()


def test_a_position_is_read_at_each_call():
    samples = [(rand(6), torch.tensor(n)) for n in (2, 4)]
    check(write, samples, frontend="torch.compile", ours="cumsum", pytorch=["select"])


def test_a_float_is_read_at_each_call():
    samples = [(rand(6), torch.tensor(n)) for n in (2.0, 0.5)]
    check(
        scale,
        samples,
        frontend="torch.compile",
        pytorch=[] if upstream.at_least("2.15") else ["mul"],
    )


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_python_float_can_change(dynamic):
    def model(x, temperature):
        return (x / temperature).cumsum(0)

    torch._dynamo.reset()
    compiled = torch.compile(model, backend="torch_tensorrt", options=OPTIONS, dynamic=dynamic)
    x = torch.ones(3, device=DEVICE)
    assert [compiled(x, t)[-1].item() for t in (0.5, 2.0, 0.25, 2.0)] == [6, 1.5, 12, 1.5]


def test_a_buffer_is_read_at_each_call():
    check(Counter(), [(rand(6),)] * 3, frontend="torch.compile", pytorch=["mul"])


@pytest.mark.skipif(not upstream.at_least("2.12"), reason="2.11 folds nothing")
def test_a_change_to_a_weight_is_seen():
    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(3.0))

        def forward(self, x):
            return scale(x, self.weight)

    torch._dynamo.reset()
    model, x = Scaled().to(DEVICE), torch.ones(3, device=DEVICE)
    compiled = torch.compile(model, backend="torch_tensorrt", options=OPTIONS)
    assert compiled(x)[0] == 3
    model.weight.fill_(5)
    assert compiled(x)[0] == 5


@pytest.mark.skipif(not upstream.at_least("2.12"), reason="2.11 folds nothing")
def test_stock_keeps_the_first_value():
    assert is_applied("item")
    x = torch.ones(3, device=DEVICE)
    with trt_patches.disabled():
        compiled = torch.compile(scale, backend="torch_tensorrt", options=OPTIONS)
        results = [compiled(x, torch.tensor(n, device=DEVICE))[0].item() for n in (2, 5)]
    assert results == [2, 2]
