"""Which layers of the built network are half, and which float32."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    DEVICE,
    FRONTENDS,
    as_module,
    check,
    compile_model,
    dim,
    export,
    on_device,
    rand,
    seen,
    upstream,
)
from torch import nn

import trt_patches
from trt_patches.fx.families import PRODUCTS
from trt_patches.fx.nodes import packet_of

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
pytestmark = pytest.mark.filterwarnings("ignore:.*is an old option")


def autocast(dtype=F16, **options):
    """With float32 sums, every product's layer would be in float32, whatever its factors are."""
    options |= {"use_fp32_acc": False}
    return {"enable_autocast": True, "autocast_low_precision_type": dtype, **options}


def products():
    return [layer.output for layer in seen.of_kind("MATRIX_MULTIPLY", "CONVOLUTION")]


def with_weights(function, count=2):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(count))
            self.register_buffer("rates", 100.0 ** -torch.linspace(0, 1, 8))

        def forward(self, x):
            return function(self, x)

    return Model()


MLP = with_weights(lambda m, x: m.layers[1](F.gelu(m.layers[0](x))))


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_enabled_precisions_makes_products_half_and_keeps_the_types_outside(frontend, dtype):
    trt_patches.apply(skip="half_activations")  # which casts around the GELU on purpose
    check(
        MLP,
        [(rand(4, 16),)],
        frontend=frontend,
        atol=3 * torch.finfo(dtype).eps,
        enabled_precisions={F32, dtype},
        use_fp32_acc=False,
    )
    assert products() == [dtype] * 2
    assert [layer.output for layer in seen.of_kind("ACTIVATION")] == [dtype], (
        "no round trip between"
    )


def test_convolution():
    check(nn.Conv2d(3, 4, 3), [(rand(1, 3, 8, 8),)], atol=5e-3, **autocast())
    assert products() == [F16]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_a_model_in_half_precision_is_left_alone(dtype):
    model, samples = as_module(MLP).to(dtype), [(rand(4, 16, dtype=dtype),)]
    check(model, samples)
    plain = list(seen.layers)
    check(model, samples, enabled_precisions={F16})
    assert seen.layers == plain


def by_outer(m, x):
    return torch.outer(torch.arange(x.shape[1], device=x.device).float(), m.rates).repeat(1, 2)


def by_matmul(m, x):
    position = (x[..., 0] < 100).cumsum(1)[:, None].to(x.dtype)
    angle = (m.rates[None, :, None].expand(x.shape[0], -1, 1) @ position).transpose(1, 2)
    return torch.cat([angle, angle], -1)


def by_einsum_of_a_slice(m, x):
    position = torch.arange(4096.0, device=x.device)[: x.shape[1]] / 2
    return torch.einsum("i,j->ij", position, m.rates).reshape(-1, 8, 1).expand(-1, -1, 2).flatten(1)


@pytest.mark.parametrize("angles", [by_outer, by_matmul, by_einsum_of_a_slice])
@pytest.mark.parametrize(
    "options",
    [autocast(BF16), {"enabled_precisions": {BF16}, "use_explicit_typing": False}],
    ids=["new", "old"],
)
def test_rotary_angles_stay_float32(angles, options):
    model = with_weights(lambda m, x: m.layers[0](x).tanh() * angles(m, x).cos())
    check(
        model,
        [(rand(2, n, 16),) for n in (8, 4000)],
        [{1: dim("n", 2, 4000)}],
        atol=0.02,
        **options,
    )
    assert products().count(BF16) == 1
    assert [layer.inputs for layer in seen.of_kind("UNARY") if "cos" in layer.name] == [[F32]]


def test_integers_and_indices_are_never_cast():
    def function(m, x):
        rows = (x[:, 0] < 100).cumsum(0) - 1
        return m.layers[0](x).index_put((rows.flip(0),), x)[rows], rows

    check(
        with_weights(function),
        [(rand(n, 16),) for n in (5, 3000)],
        [{0: dim("n", 2, 3000)}],
        **autocast(),
    )
    assert products() == [F16]


def handwritten_norm(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, [16]),
        lambda x: F.rms_norm(x, [16]),
        lambda x: F.group_norm(x, 2),
        handwritten_norm,
    ],
)
def test_norms_take_values_beyond_fp16(norm):
    model = with_weights(lambda m, x: m.layers[1](norm(x * 1e6 + m.layers[0](x))))
    check(model, [(rand(4, 16),)], atol=5e-3, **autocast())
    assert products() == [F16] * 2
    assert {layer.inputs[0] for layer in seen.of_kind("NORMALIZATION", "REDUCE")} == {F32}


def test_cumsum_accumulates_in_float32():
    compile_model(
        with_weights(lambda m, x: m.layers[1](m.layers[0](x).cumsum(0))),
        (rand(40, 16),),
        **autocast(),
    )
    assert [layer.output for layer in seen.of_kind("CUMULATIVE")] == [F32]
    assert products() == [F16] * 2


def test_a_region_upcast_from_half_stays_float32():
    compile_model(
        lambda x, y: ((x.float() @ y).half(), y @ y), (rand(4, 4).half(), rand(4, 4)), **autocast()
    )
    assert products() == [F32, F16]


def test_a_float_call_in_a_float32_model_opens_a_region():
    def function(m, x):
        h = m.layers[0](x).float()
        return m.layers[1]((h @ h.T @ h).to(x.dtype))

    compile_model(with_weights(function), (rand(4, 16),), **autocast())
    assert products() == [F16, F32, F32, F16]


def test_a_disabled_torch_autocast_region_stays_float32():
    def function(m, x):
        h = m.layers[0](x)
        with torch.autocast(x.device.type, enabled=False):
            return m.layers[1](h)

    compile_model(with_weights(function), (rand(4, 16),), **autocast())
    assert products() == [F16, F32]


@pytest.mark.parametrize(
    ("exclusion", "expected"),
    [
        ({"autocast_excluded_nodes": {r"layers\.1"}}, [F16, F32]),
        ({"autocast_excluded_ops": {"torch.ops.aten.linear.default"}}, [F32, F32]),
        ({"autocast_excluded_ops": {torch.ops.aten.linear}}, [F32, F32]),
        ({"autocast_excluded_ops": [torch.ops.aten.linear.default]}, [F32, F32]),
    ],
)
def test_the_users_exclusions(exclusion, expected):
    compile_model(MLP, (rand(4, 16),), **autocast(**exclusion))
    assert products() == expected


def test_torch_compile_has_module_paths_to_exclude():
    [x], options = on_device([rand(4, 16)]), autocast(autocast_excluded_nodes={r".*layers.*1"})
    compile_model(MLP, (x,), frontend="torch.compile", **options)(x)
    assert products() == [F16, F32]


def test_calibration_keeps_large_values_in_float32():
    model = with_weights(lambda m, x: m.layers[1](m.layers[0](x).relu() * 1e6))
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(*on_device([rand(8, 16)])), 4
    )
    compile_model(model, (rand(4, 16),), **autocast(autocast_calibration_dataloader=loader))
    assert products() == [F16, F32]


@pytest.mark.usefixtures("gpu_attention")
def test_attention_is_half_and_its_mask_gives_no_nan():
    mask = torch.zeros(2, 1, 16, 16)
    mask[1, :, :, 9:] = torch.finfo(F32).min
    check(
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
        [(rand(2, 4, 16, 32), mask)],
        atol=0.01,
        **autocast(),
    )
    assert {layer.output for layer in seen.of_kind("MATRIX_MULTIPLY", "ATTENTION_OUTPUT")} == {F16}


@pytest.mark.skipif(not upstream.at_least("2.15"), reason="earlier settings keep the data itself")
def test_refit_remembers_the_calibration():
    """Refit lowers the new program under a copy of the engine's settings, which has no data."""
    model = as_module(with_weights(lambda m, x: m.layers[1](m.layers[0](x).relu() * 1e6)))
    x = rand(4, 16).to(DEVICE)
    compile_model(model, (x,), **autocast(autocast_calibration_dataloader=[(x,)]))
    settings = pickle.loads(pickle.dumps(seen.settings[0]))
    assert settings.autocast_calibration_dataloader is None
    program = upstream.hook("pre_lowering")(export(model, (x,)), settings)
    decomposed = program.run_decompositions(upstream.hook("decompositions")(False))
    graph = upstream.hook("post_lowering")(decomposed.module(), settings).graph
    again = [n.meta["val"].dtype for n in graph.nodes if packet_of(n) in PRODUCTS]
    assert again == products() == [F16, F32]
