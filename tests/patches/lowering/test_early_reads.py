import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import GPU, as_module, check, compile_model, is_applied, loose, on_device, rand
from torch import nn

import trt_patches
from trt_patches import upstream
from trt_patches.upstream.pytorch import keep_busy

pytestmark = pytest.mark.skipif(not is_applied("early_reads"), reason="not needed here")


class Block(nn.Module):
    def __init__(self, combine, layer, narrow, wide):
        super().__init__()
        self.wide, self.also_wide = layer(narrow, wide), layer(narrow, wide)
        self.same, self.narrow, self.last = layer(wide, wide), layer(wide, narrow), layer(wide, 8)
        self.combine = combine

    def forward(self, x):
        return self.last(self.combine(self, x, self.wide(x)).relu())


def convolutions(combine):
    return Block(combine, lambda a, b: nn.Conv2d(a, b, 1), 64, 256), (3, 64, 24, 32)


def linear_layers(combine):
    return Block(combine, nn.Linear, 512, 1024), (2048, 512)


RACING = {
    "a shortcut": lambda m, x, y: m.also_wide(x.sin()) + y,
    "its own input": lambda m, x, y: m.same(y) + y,
    "behind leaky ReLUs": lambda m, x, y: F.leaky_relu(m.same(z := F.leaky_relu(y))) + z,
    "behind GELU": lambda m, x, y: m.same(z := F.gelu(y)) + z,
}
each_kind = pytest.mark.parametrize("kind", RACING)
each_layer = pytest.mark.parametrize("layers", [convolutions, linear_layers])


@each_kind
@each_layer
@pytest.mark.sample(4)
def test_a_kernel_stands_between_the_two(kind, layers):
    model, shape = layers(RACING[kind])
    compiled = check(model, [(rand(*shape),)], atol=0.01, disable_tf32=False)
    assert GPU or any("Sele" in name for name in plans.kernels(compiled))


@each_layer
def test_a_residual_from_further_back_stays_in_the_epilogue(layers):
    model, shape = layers(lambda m, x, y: m.also_wide(m.narrow(y).relu()) + y)
    compiled = compile_model(model, (rand(*shape),))
    assert "early_reads" not in compiled.meta["trt_patches"]["changed_by"]


@pytest.mark.parametrize("gate", [F.silu, F.gelu, F.relu])
def test_a_gated_unit_is_left_alone_where_it_is_one_product(gate):
    model, shape = linear_layers(lambda m, x, y: gate(y) * m.also_wide(x))
    compiled = compile_model(model, (rand(*shape),))
    assert ("early_reads" in compiled.meta["trt_patches"]["changed_by"]) == (gate is F.relu)
    assert GPU or any("Mul" in name for name in plans.kernels(compiled))


@pytest.mark.gpu
@each_kind
@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_every_call_is_right(kind, layers, dtype):
    """The data alternates, since a stale read of the same data would be right."""
    trt_patches.apply(skip=["cuda_graphs", "self_check"])
    model, shape = layers(RACING[kind])
    model, data = as_module(model).to(dtype), on_device([rand(*shape).to(dtype) for _ in range(2)])
    compiled = compile_model(model, (data[0],), disable_tf32=False)
    for x in [*data] * 40:
        keep_busy(x.device)
        torch.testing.assert_close(compiled(x), model(x), atol=0.01, rtol=0)


def test_the_selection_leaves_no_nan_in_the_padding_of_an_odd_width():
    model = Block(lambda m, x, y: F.elu(y) * m.also_wide(x), nn.Linear, 16, 7).bfloat16()
    samples = [(rand(1, length, 16).bfloat16(),) for length in (12, 7)]
    compiled = check(model, samples, [{1: loose()}])
    # Before 1.6, the slice that drops a spare row already keeps the join out of both products.
    guard = "early_reads" if upstream.does("kernels for one row kept apart") else "single_rows"
    assert guard in compiled.meta["trt_patches"]["changed_by"]
    assert not any("Mul" in name for name in plans.epilogues(compiled))
    assert not plans.names_a_nan(compiled)


def test_a_gate_on_a_reshaped_result():
    def gated(m, x, y):
        return m.same(y).view(x.shape[0], 4, -1).flatten(1) * m.also_wide(x).sigmoid()

    check(
        Block(gated, nn.Linear, 16, 32), [(rand(n, 16),) for n in (5, 3)], [{0: loose()}], atol=1e-5
    )


def test_two_products_that_are_compared():
    model = Block(lambda m, x, y: y.logical_and(m.also_wide(x)).to(y.dtype), nn.Linear, 16, 32)
    check(model, [(rand(5, 16),)], atol=1e-5)
