import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import (
    FRONTENDS,
    GPU,
    as_module,
    check,
    compile_model,
    loose,
    on_device,
    rand,
    seen,
    upstream,
)
from torch import nn

fused = pytest.mark.skipif(not upstream.is_rtx(), reason="only products are covered")


def error_over_eagers(model, sample, **options):
    model, sample = as_module(model), on_device(sample)
    exact = as_module(model).double()(*(x.double() if x.is_floating_point() else x for x in sample))
    compiled = compile_model(model, sample, **options)
    return (compiled(*sample) - exact).norm() / (model(*sample) - exact).norm()


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize("given", [{}, {"use_fp32_acc": False}], ids=["default", "passed"])
def test_it_is_the_default_and_a_value_that_is_passed_wins(frontend, given):
    sample = [rand(64, 4096).half()]
    ratio = error_over_eagers(nn.Linear(4096, 64).half(), sample, frontend=frontend, **given)
    [product] = seen.of_kind("MATRIX_MULTIPLY")
    assert product.output == (torch.float16 if given else torch.float32)
    assert given or ratio < 1.5


@pytest.mark.parametrize("kind", ["linear", "matmul", "addmm"])
def test_a_long_product_where_tensorrt_ignores_the_casts(kind, monkeypatch):
    monkeypatch.setattr(upstream, "ignores_casts_around_products", lambda: True)
    weight, bias = rand(1024, 64).half() / 32, rand(64).half()
    model = {
        "linear": lambda x, weight, bias: F.linear(x, weight.T, bias),
        "matmul": lambda x, weight, bias: x[None] @ weight,
        "addmm": lambda x, weight, bias: torch.addmm(bias, x, weight, beta=2),
    }[kind]
    samples = [(rand(n, 1024).half(), weight, bias) for n in (64, 3)]
    check(model, samples, [{0: loose()}, None, None])
    assert {layer.output for layer in seen.of_kind("ELEMENTWISE")} >= {torch.float32}


@pytest.mark.skipif(not upstream.is_rtx(), reason="only products are covered")
@pytest.mark.parametrize("kind", ["a bias", "no bias", "a batch norm"])
def test_a_convolution(kind):
    layers = [nn.Conv2d(64, 256, 3, bias=kind != "no bias"), nn.Conv2d(256, 8, 3)]
    if kind == "a batch norm":
        layers.insert(1, nn.BatchNorm2d(256))
        nn.init.uniform_(layers[1].running_var, 0.1, 3)
    ratio = error_over_eagers(nn.Sequential(*layers).half(), [rand(2, 64, 12, 12).half()])
    assert ratio < 1.5
    assert {layer.output for layer in seen.of_kind("CONVOLUTION")} == {torch.float32}


ATTENTION = {
    "plain": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v),
    "padding": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m),
    "a bias": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m.to(q.dtype), scale=0.2),
    "causal": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "causal, more keys": lambda q, k, v, m: F.scaled_dot_product_attention(
        q[:, :, :7], k, v, is_causal=True
    ),
    "groups": lambda q, k, v, m: F.scaled_dot_product_attention(
        q, k[:, :2], v[:, :2], enable_gqa=True
    ),
}


@pytest.mark.skipif(upstream.does("causal masks that are not square"), reason="it has a kernel")
def test_attention_that_has_no_exact_kernel_runs_in_pytorch():
    sample = [*(rand(2, 4, 33, 64).half() for _ in range(3)), rand(1)]
    check(ATTENTION["causal, more keys"], [sample], pytorch={"scaled_dot_product_attention"})


@fused
@pytest.mark.parametrize("kind", ATTENTION)
@pytest.mark.sample(3)
def test_attention_stays_one_kernel(kind):
    if "more keys" in kind and not upstream.does("causal masks that are not square"):
        pytest.skip("this TensorRT fuses it wrongly")

    def sample(length):
        return [*(rand(2, 4, length, 64).half() for _ in range(3)), rand(2, 1, 1, length) > -1]

    sizes = [*[{2: loose(20, 512)}] * 3, {3: loose(20, 512)}]
    limit = None if GPU else 5e-3  # the evaluator rounds the scores, which the kernel does not
    compiled = check(ATTENTION[kind], [sample(256), sample(33)], sizes, atol=limit)
    assert GPU or plans.attention_sums(compiled) == {"fp32"}


@fused
def test_a_nan_reaches_just_the_queries_that_see_it():
    q, k, v = on_device(rand(1, 2, 32, 64).half() for _ in range(3))
    k[0, 0, 20, 3], q[0, 1, 5, 0] = torch.nan, torch.nan
    for kind in ("plain", "causal"):
        model = lambda *parts, kind=kind: ATTENTION[kind](*parts, None)  # noqa: E731
        want = torch.zeros(1, 2, 32, dtype=torch.bool)
        want[0, 0, 20 if kind == "causal" else 0 :], want[0, 1, 5] = True, True
        assert torch.equal(compile_model(model, (q, k, v))(q, k, v).isnan().all(3).cpu(), want)


@fused
def test_one_head_is_not_fused_where_that_can_be_wrong(monkeypatch):
    does = upstream.does
    monkeypatch.setattr(upstream, "does", lambda what: "one head" in what or does(what))
    check(
        ATTENTION["padding"], [(*(rand(2, 1, 9, 16).half() for _ in "qkv"), rand(2, 1, 1, 9) > -1)]
    )
    assert [layer.output for layer in seen.of_kind("SOFTMAX")] == [torch.float32]
