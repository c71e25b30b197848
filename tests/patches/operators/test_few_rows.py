import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.blocks import Block
from support.harness import (
    GPU,
    OPTIONS,
    as_module,
    check,
    compile_model,
    dim,
    is_applied,
    on_device,
    rand,
    self_checking,
    torch_tensorrt,
)
from torch import nn

import trt_patches
from benchmarks import decode
from trt_patches.fx.nodes import tensors_of
from trt_patches.pipeline.outline import engine_calls

pytestmark = pytest.mark.skipif(not is_applied("few_rows"), reason="not on this stack")
WIDTH = 64
HALVES = torch.float16, torch.bfloat16


def has_acted(compiled):
    return "few_rows" in compiled.meta["trt_patches"]["changed_by"]


def narrowing(function, terms=2048, columns=WIDTH, bias=True):
    """The function gets the input, a residual and the layer."""
    layer = nn.Linear(terms, columns, bias)
    return Block(lambda x, layer: function(x, x[..., :columns].sin(), layer), layer)


def residual(x, other, layer):
    return other + layer(x)


def twice(x, other, layer):
    other = other + layer(x)
    return other.softmax(-1) + layer(x * other.abs().mean())


ENDS = {
    "residual first": narrowing(residual),
    "residual last": narrowing(lambda x, other, layer: layer(x) + other, bias=False),
    "reshaped": narrowing(lambda x, other, f: other + f(x.flatten(0, -2)).view(other.shape)),
    "normalized": narrowing(lambda *given: F.rms_norm(residual(*given), [WIDTH])),
    "applied twice": narrowing(twice, columns=512),
}


@pytest.mark.sample(6)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ENDS)
def test_a_long_layer_for_one_row_is_split(name, dtype):
    samples = [(rand(1, 1, 2048, dtype=dtype),) for _ in range(2)]
    assert has_acted(check(as_module(ENDS[name]).to(dtype), samples))


@pytest.mark.parametrize("sizes", [(), (2,), (4, 1), (2, 8)], ids=str)
def test_a_very_long_layer_is_split_for_several_rows_too(sizes):
    sample = (rand(*sizes, 8192, dtype=torch.float16),)
    assert has_acted(check(narrowing(residual, 8192).half(), [sample]))


def test_a_constant_may_be_the_residual():
    model = Block(
        lambda x, layer, other: other.weight + layer(x), nn.Linear(2048, 8), nn.Linear(8, 1)
    )
    assert has_acted(check(model.half(), [(rand(1, 2048, dtype=torch.float16),)]))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_parts_cost_no_accuracy(dtype):
    """Rounding their sum too, before the residual is added, would give 1.2 times eager's error."""
    model = Block(lambda x, layer: x[:, :1024] / 8 + layer(x), nn.Linear(8192, 1024, False))
    model, [x] = as_module(model).to(dtype), on_device([torch.randn(16, 8192).to(dtype)])
    compiled, exact = compile_model(model, [x]), as_module(model).double()(x.double())
    assert has_acted(compiled)
    assert (compiled(x) - exact).norm() < 1.05 * (model(x) - exact).norm()


def test_infinity_and_nan_reach_only_their_own_rows():
    sample = rand(3, 8192, dtype=torch.float16)
    sample[0, 100], sample[1, 8000] = torch.inf, torch.nan
    samples = [(rand(3, 8192, dtype=torch.float16),), (sample,)]
    assert has_acted(check(narrowing(residual, 8192).half(), samples))


OTHERS = {
    "short": (narrowing(residual, 1024), (1, 1024)),
    "short for two rows": (narrowing(residual), (2, 2048)),
    "many rows": (narrowing(residual, 8192), (17, 8192)),
    "wide": (narrowing(residual, columns=1032), (1, 2048)),
    "not divisible": (narrowing(residual, 2056), (1, 2056)),
    "no residual": (narrowing(lambda x, other, layer: other * layer(x)), (1, 2048)),
    "scaled": (narrowing(lambda x, other, f: other.add(f(x), alpha=2)), (1, 2048)),
    "broadcast": (narrowing(lambda x, other, f: other.mT + f(x)), (1, 2048)),
    "a wider residual": (narrowing(lambda x, other, f: other.float() + f(x)), (1, 2048)),
    "added to itself": (narrowing(lambda x, _, f: (y := f(x)) + y), (1, 2048)),
    "read again": (narrowing(lambda x, other, f: (other + (y := f(x))) * y), (1, 2048)),
}


@pytest.mark.sample(5)
@pytest.mark.parametrize("name", OTHERS)
def test_other_layers_stay_as_they_are(name):
    model, shape = OTHERS[name]
    assert not has_acted(check(as_module(model).half(), [(rand(*shape, dtype=torch.float16),)]))


def test_a_layer_may_give_a_single_number():
    assert not has_acted(check(F.linear, [rand(2, 8, dtype=torch.float16).unbind()]))


def test_dynamic_rows_stay_as_they_are():
    samples = [(rand(n, 8192, dtype=torch.float16),) for n in (2, 1)]
    assert not has_acted(check(narrowing(residual, 8192).half(), samples, ({0: dim("n", 1, 4)},)))


def signs(run):
    """They change after each run of that length."""
    return torch.tensor([1, -1]).repeat_interleave(run).repeat(1024 // run)


def with_weights(weights, dtype=torch.float16):
    model = narrowing(residual).to(dtype)
    model.layers[0].weight.data.copy_(weights)
    return model


@pytest.mark.parametrize("run", [1, 64, 512, 1024])
def test_stretches_of_the_sum_may_overflow_and_cancel(run):
    assert has_acted(check(with_weights(signs(run) / 4), [(torch.full((1, 2048), 1024).half(),)]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [256, 1 / 4])
def test_weights_whose_parts_cancel_are_not_split(size, dtype):
    x = 64 + rand(1, 2048, dtype=dtype) * (size < 1)
    assert not has_acted(check(with_weights(size * signs(8), dtype), [(x,)]))


def test_weights_whose_parts_could_overflow_are_not_split():
    x = (signs(8) * signs(1)).half()[None]
    assert not has_acted(check(with_weights(256 * signs(1)), [(x,)]))


def test_the_self_check_mends_a_layer_whose_inputs_make_its_parts_cancel():
    [x] = on_device([1024 * (signs(8) * signs(1)).half()[None]])
    model = as_module(with_weights(signs(1) / 4))
    with self_checking(), pytest.warns(trt_patches.PatchWarning, match="an engine disagreed"):
        compiled = compile_model(model, [x])
    torch.testing.assert_close(compiled(x), model(x))


def test_pytorchs_setting_can_forbid_rounded_parts():
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    try:
        assert not has_acted(check(narrowing(residual).half(), [(torch.ones(1, 2048).half(),)]))
    finally:
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True


@pytest.mark.parametrize("name", ["linear.default", "add.Tensor"])
def test_what_the_user_puts_in_pytorch_stays_as_it_is(name):
    options = {"torch_executed_ops": {f"torch.ops.aten.{name}"}, "pytorch": [name.split(".")[0]]}
    sample = (rand(1, 2048, dtype=torch.float16),)
    compiled = check(narrowing(residual).half(), [sample], **options)
    assert not has_acted(compiled)
    assert all(len(result) == 1 for result in tensors_of([n for n, _ in engine_calls(compiled)]))


@pytest.mark.skipif(GPU, reason="it reads the evaluator's plan")
def test_the_weights_are_rearranged_by_the_builder_and_held_once():
    model, sample = as_module(ENDS["applied twice"]).half(), [rand(1, 1, 2048, dtype=torch.float16)]
    compiled = compile_model(model, sample)
    trt_patches.apply(skip="few_rows")
    [ours], [plain] = map(plans.plans_of, (compiled, compile_model(model, sample)))
    assert len(ours) - len(plain) < model.layers[0].weight.nbytes / 2
    assert plans.most_blocks(compiled) < 64  # a kernel over the weights would have 512 or more


def test_the_weights_go_with_the_model():
    [x], model = on_device([rand(1, 2048, dtype=torch.float16)]), as_module(narrowing(residual))
    weight = weakref.ref(model.half().layers[0].weight)
    assert has_acted(torch_tensorrt.compile(model, inputs=[x], **OPTIONS))
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("groups", [16, 8])
def test_values_for_a_cache_are_computed_with_the_queries_and_keys(groups):
    step = decode.step(1, 512, False, layers=1, heads=16, groups=groups)
    compiled = check(step.model, [step.inputs], atol=step.atol)
    assert has_acted(compiled)
    assert GPU or plans.joined_layers(compiled)[0] == 3
