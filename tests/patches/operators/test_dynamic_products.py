import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.blocks import Block
from support.harness import GPU, as_module, check, compile_model, dim, is_applied, on_device, rand
from torch import nn
from torch.profiler import ProfilerActivity, profile

import trt_patches
from trt_patches.fx.nodes import tensors_of
from trt_patches.pipeline.outline import dynamic_engines, engine_calls
from trt_patches.upstream.specialization import FIRST, SPECIALIZED, kernels

pytestmark = pytest.mark.skipif(not is_applied("dynamic_products"), reason="not on this stack")
WIDTH = 384
SIZES = ({0: dim("batch", 1, 8), 1: dim("length", 2, 256)},)
HALVES = torch.float16, torch.bfloat16


def linears(function, *layers):
    """Each layer is given by its width and its bias."""
    return Block(function, *(nn.Linear(WIDTH, *layer) for layer in layers))


def attention(x, q, k, v, out):
    heads = (layer(x).unflatten(2, (-1, 64)).transpose(1, 2) for layer in (q, k, v))
    return x + out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def twice(x, gate, up):
    for _ in range(2):
        x = F.silu(gate(x)) * up(x)
    return x


FULL, BARE = (WIDTH, True), (WIDTH, False)
BLOCKS = {  # with the number of products that they come to
    "attention without a bias for its keys": (linears(attention, FULL, BARE, FULL, FULL), 2),
    "gelu": (linears(lambda x, up, down: x + down(F.gelu(up(x))), FULL, FULL), 2),
    "squared relu": (linears(lambda x, up, down: x + down(up(x).relu() ** 2), FULL, FULL), 2),
    "gated": (linears(lambda x, a, b, c: x + c(F.silu(a(x)) * b(x)), BARE, BARE, BARE), 2),
    "narrow beside wide": (
        linears(lambda x, a, b: (a(x).tanh(), b(x) * 2), (4 * WIDTH, True), (64, True)),
        1,
    ),
    "transposed": (linears(lambda x, layer: layer(x).mT.softmax(2), FULL), 1),
    "applied twice": (linears(twice, FULL, FULL), 2),
}


def samples(dtype):
    return [(rand(*size, WIDTH, dtype=dtype),) for size in ((4, 64), (1, 2), (3, 131))]


def has_acted(compiled):
    return "dynamic_products" in compiled.meta["trt_patches"]["changed_by"]


def products(compiled, x):
    """For each product, whether it has Hopper's kernel, or with no GPU the cause of that."""
    if not GPU:
        return ["CastNegCastNeg" in name for name in plans.epilogues(compiled)]
    [x] = on_device([x])
    with kernels(dynamic_engines(compiled), SPECIALIZED):
        compiled(x)
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            compiled(x)
            torch.cuda.synchronize()
    return ["sm90" in event.name for event in recorded.events() if "matMul" in event.name]


@pytest.mark.sample(7)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_every_product_gets_hoppers_kernel(name, dtype):
    model, count = BLOCKS[name]
    compiled = check(as_module(model).to(dtype), samples(dtype), SIZES)
    assert products(compiled, rand(8, 256, WIDTH, dtype=dtype)) == [True] * count


@pytest.mark.skipif(GPU, reason="it reads the evaluator's plan")
def test_joined_weights_are_folded_and_held_once():
    model, sample = as_module(BLOCKS["applied twice"][0]).half(), samples(torch.float16)[0]
    compiled = compile_model(model, sample, SIZES)
    trt_patches.apply(skip="dynamic_products")
    [ours], [plain] = map(plans.plans_of, (compiled, compile_model(model, sample, SIZES)))
    assert len(ours) - len(plain) < model.layers[0].weight.nbytes
    assert not [name for name in plans.kernels(compiled) if "Conc" in name]


def narrow():
    return Block(lambda x, a, b: x + b(F.gelu(a(x))), nn.Linear(96, 384), nn.Linear(384, 96)).half()


def test_narrow_layers_get_it_too_if_they_have_many_rows():
    given = [(rand(n, 32, 32, 96, dtype=torch.float16),) for n in (4, 1)]
    compiled = check(narrow(), given, ({0: dim("batch", 1, 32)},))
    assert products(compiled, rand(32, 32, 32, 96, dtype=torch.float16)) == [True] * 2


@pytest.mark.parametrize("sizes", [(4, 256), (4096,)], ids=["fewer rows", "a plain matrix"])
def test_other_narrow_layers_stay_as_they_are(sizes):
    sample = [rand(*sizes, 96, dtype=torch.float16)]
    assert not has_acted(compile_model(narrow(), sample, ({0: dim("batch", 1, 8192)},)))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_norm_before_such_a_layer_is_computed_over_its_rows(dtype):
    def block(x, norm, layer):
        return (x := norm(x)) + layer(x)

    norm = nn.LayerNorm(WIDTH)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    compiled = check(Block(block, norm, nn.Linear(WIDTH, WIDTH)).to(dtype), samples(dtype), SIZES)
    norms = [name for name in plans.kernels(compiled) if "Mean" in name]
    assert GPU or [name.startswith("__myl_Resh") for name in norms] == [True]


def activated(width=WIDTH):
    return linears(lambda x, layer: F.gelu(layer(x)), (width, True))


@pytest.mark.parametrize(
    ("model", "sizes", "dtype", "dynamic"),
    [
        (activated(), (4, 64), torch.float16, None),
        (activated(), (2, 8), torch.float16, SIZES),
        (activated(), (4, 64), torch.float32, SIZES),
        (activated(64), (4, 64), torch.float16, SIZES),
        (nn.Linear(WIDTH, WIDTH), (4, 64), torch.float16, SIZES),
        (linears(lambda x, a, b: a(x) * b(x), FULL, (1, True)), (4, 64), torch.float16, SIZES),
    ],
    ids=["static", "few rows", "float32", "narrow", "returned", "beside one that cannot be joined"],
)
def test_other_layers_stay_as_they_are(model, sizes, dtype, dynamic):
    assert not has_acted(
        compile_model(model.to(dtype), [rand(*sizes, WIDTH, dtype=dtype)], dynamic)
    )


def test_a_layer_that_the_user_puts_in_pytorch_stays_as_it_is():
    options = {"torch_executed_ops": {"torch.ops.aten.linear.default"}, "pytorch": ["linear"]}
    assert not has_acted(check(activated().half(), samples(torch.float16), SIZES, **options))


def test_no_weight_passes_between_engines_and_no_step_can_split_one():
    def blocks(x, *layers):
        for a, b in zip(layers[::2], layers[1::2], strict=True):
            x = (a(x) * b(x)).float().logcumsumexp(1).to(x.dtype)
        return x

    names = "neg.default", "cat.default", "slice.Tensor"
    options = {"torch_executed_ops": {f"torch.ops.aten.{name}" for name in names}}
    model = linears(blocks, *[FULL] * 4).half()
    compiled = check(model, samples(torch.float16), SIZES, pytorch=["logcumsumexp"], **options)
    results = tensors_of([call for call, _ in engine_calls(compiled)])
    assert has_acted(compiled)
    assert [result.dim() for result in results] == [3, 3, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [FIRST, SPECIALIZED])
def test_combined_results_do_not_race(kind):
    def combined(x, a, b, c, d):
        y = a(x)
        z = y + b(y.relu())
        return z + d(c(z) * z)

    model = as_module(linears(combined, *[FULL] * 4)).half()
    compiled = compile_model(model, samples(torch.float16)[0], SIZES)
    inputs = [torch.randn(8, 256, WIDTH, device="cuda").half() for _ in range(200)]
    with kernels(dynamic_engines(compiled), kind):
        results = [compiled(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, model(x), atol=1e-2, rtol=0)
