"""What verify compares and reports."""

import json
import math

import pytest
import torch
from support.harness import (
    DEVICE,
    OPTIONS,
    as_module,
    compile_model,
    dim,
    export,
    on_device,
    rand,
    torch_tensorrt,
    upstream,
)
from torch import nn

import trt_patches
from trt_patches import verify

X = rand(4, 8).to(DEVICE)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += x[0]
        x.mul_(2)
        return {"y": x.logcumsumexp(0) + self.total}


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
def test_a_right_model_passes_and_nothing_is_changed(frontend):
    model, x = as_module(Stateful()), X.clone()
    compiled = compile_model(model, (x,), frontend=frontend)
    report = verify(model, compiled, [(x,), (x + 1,)])
    assert report, report
    assert (report.pytorch_ops, "cumsum" in report.patches) == (
        ("aten.logcumsumexp.default",),
        True,
    )
    assert report.engines >= 1
    assert {c.what for c in report.samples[1].comparisons} == {
        "output['y']",
        "input[0]",
        "buffer total",
    }
    assert torch.equal(x, X)
    assert not any(buffer.any() for buffer in (*model.buffers(), *compiled.buffers()))


def test_torch_compile_of_the_same_module_shares_its_state():
    model = as_module(Stateful())
    torch._dynamo.reset()
    assert verify(model, torch.compile(model, backend="torch_tensorrt", options=OPTIONS), [X, X])
    assert not model.total.any()


def test_a_lost_write_is_reported():
    model = as_module(Stateful())
    with trt_patches.disabled():
        report = verify(model, compile_model(model, (X,)), [X, X])
    assert "sample 0, input[0]: 32 of 32 values differ" in "".join(report.problems)
    assert report.patches == ()
    assert json.loads(report.to_json())["ok"] is False
    with pytest.raises(trt_patches.VerificationError, match="DIFFERS"):
        report.raise_if_failed()


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [
        (lambda x: x + 1e-2, "values differ"),
        (lambda x: x.half(), "is float16[4, 8], expected float32[4, 8]"),
        (lambda x: x[None], "is float32[1, 4, 8]"),
        (lambda x: (x, x), "has 2 values, expected 1"),
        (lambda x: x * math.nan, "it is nan"),
        (lambda x: x[9], "raised IndexError"),
    ],
)
def test_each_kind_of_difference(wrong, problem):
    report = verify(lambda x: x + 0, wrong, X)
    assert problem in str(report)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["ok"] is False


def test_integers_are_exact_and_floats_follow_the_tolerance():
    assert not verify(lambda x: x, lambda x: x + 1, torch.tensor([2**60]), atol=5)
    assert verify(lambda x: x, lambda x: x + 0.1, X, atol=0.2)
    mask = torch.tensor([torch.finfo().min, 1.0, math.nan, math.inf])
    assert verify(lambda x: x, lambda x: x + 0, mask)
    assert not verify(lambda x: x, lambda x: x + 0.1, mask), "a huge value must not hide the rest"


@pytest.mark.parametrize(
    ("samples", "count"),
    [((X, X), 1), ([X, X], 1), ([(X, X)] * 3, 3), ([{"a": X, "b": X}], 1), (((X,), {"b": X}), 1)],
)
def test_samples_as_people_pass_them(samples, count):
    report = verify(lambda a, b: a + b, lambda a, b: b + a, samples)
    assert (report.ok, len(report.samples)) == (True, count)


def test_bad_arguments():
    with pytest.raises(ValueError, match="no samples"):
        verify(torch.relu, torch.relu, [])
    with pytest.raises(ValueError, match="does not know its sizes"):
        verify(torch.relu, torch.relu, X, sizes=True)
    with pytest.raises(ValueError, match="pass samples"):
        verify(torch.relu, torch.relu)
    with pytest.raises(TypeError, match="not both"):
        verify(torch.relu, torch.relu, X, inputs=[X])
    for limits in ({"rtol": math.nan}, {"atol": -1e-3}):
        with pytest.raises(ValueError, match="must be zero or more"):
            verify(torch.relu, torch.relu, X, **limits)
    with pytest.raises(TypeError, match="compare must return"):
        verify(torch.relu, torch.relu, X, compare=lambda a, b: 0.5)


def test_other_sizes_of_an_exported_program():
    half = dim("half", 2, 20)
    program = export(
        as_module(lambda x, y: x[::2].cumsum(0) + y), (X, X[:2]), [{0: 2 * half}, {0: half}]
    )
    compiled = torch_tensorrt.dynamo.compile(program, inputs=[X, X[:2]], **OPTIONS)
    report = verify(program, compiled)
    assert report, report
    assert [s.inputs.split("]")[0] for s in report.samples] == [
        f"float32[{n}, 8" for n in (4, 4, 22, 40)
    ]
    assert not verify(program, lambda x, y: compiled(x, y) + (len(x) == 40))


def test_indices_are_made_up_where_the_samples_are_invalid_and_else_the_size_is_skipped():
    inputs = on_device((X, torch.tensor([3])))
    program = export(as_module(lambda x, i: x[i]), inputs, [{0: dim()}, None])
    assert not any(sample.skipped for sample in verify(program, program.module()).samples)
    program = export(as_module(lambda x, i: x[i * 0 + 3]), inputs, [{0: dim()}, None])
    report = verify(program, program.module())
    assert report
    assert [s.label for s in report.samples if s.skipped] == ["smallest"]


class Embeds(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 8)

    def forward(self, ids, mask):
        return self.table(ids) * mask[..., None]


@pytest.mark.parametrize("spelling", ["specs", "inputs", "keywords", "sizes"])
def test_a_module_is_verified_over_its_input_ranges(spelling):
    model = as_module(Embeds())
    ends = {"min_shape": (1, 2), "opt_shape": (2, 4), "max_shape": (4, 9)}
    spec = torch_tensorrt.Input(**ends, dtype=torch.int64)
    compiled = torch_tensorrt.compile(model, inputs=[spec, spec], **OPTIONS)
    sample = on_device([torch.randint(30, (2, 4)), torch.ones(2, 4, dtype=torch.int64)])
    given = {
        "specs": {"samples": [spec, spec]},
        "inputs": {"inputs": [spec, spec]},
        "keywords": {"arg_inputs": [spec], "kwarg_inputs": {"mask": spec}},
        "sizes": {"samples": [sample], "sizes": True},
    }[spelling]
    report = verify(model, compiled, **given)
    assert report, report
    shapes = [s.inputs.split("]")[0].removeprefix("int64[") for s in report.samples]
    assert shapes == ["2, 4", "1, 2", "3, 5", "4, 9"]
    compiled.register_forward_hook(lambda _, args, out: out * (len(out) < 4))
    assert verify(model, compiled, **given).problems[0].startswith("largest")


@pytest.mark.gpu
@pytest.mark.skipif(not (upstream.is_rtx() and upstream.at_least("2.13")), reason="one strategy")
@pytest.mark.parametrize(("strategy", "kind"), [("none", "first calls'"), ("eager", "specialized")])
def test_both_kinds_of_kernels_are_judged(strategy, kind):
    def spoil(engine, inputs, output):
        in_use = engine.runtime_settings.dynamic_shapes_kernel_specialization_strategy
        return output + (in_use == strategy)

    compiled = compile_model(torch.cos, (X,), [{0: dim()}])
    compiled.get_submodule("_run_on_acc_0").register_forward_hook(spoil)
    assert kind in verify(torch.cos, compiled, X).problems[0]
    torch.testing.assert_close(compiled(X), X.cos())


def test_keys_count_and_their_order_does_not():
    def model(x):
        return {"a": x, "b": -x}

    assert verify(model, lambda x: {"b": -x, "a": x}, X)
    assert not verify(model, lambda x: {"b": x, "a": -x}, X)
    assert "lacks ['b']" in str(verify(model, lambda x: {"a": x, "c": -x}, X))
    assert not verify(model, lambda x: (x, -x), X)


class Learns(nn.Module):
    def __init__(self, step=1):
        super().__init__()
        self.weight, self.step = nn.Parameter(torch.zeros(8), requires_grad=False), step

    def forward(self, x):
        self.weight += x[0].sin() * self.step
        return x * 2


def test_a_write_to_a_parameter_is_compared_and_undone():
    model = as_module(Learns())
    report = verify(model, as_module(Learns(0)), [X, X])
    assert "parameter weight" in report.problems[0]
    assert "float64" in report.judged_by
    assert verify(model, model, [X, X])
    assert verify(model, compile_model(model, (X,)), [X, X])
    assert not model.weight.any()


@pytest.mark.parametrize("static", [False, True])
def test_hugging_face_caches_are_compared_by_their_contents(static):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
    model = transformers.LlamaModel(config).eval()
    sample = {"input_ids": torch.randint(50, (1, 5)), "use_cache": True}
    if static:
        sample["past_key_values"] = transformers.StaticCache(config, 8)

    def spoils_the_cache(**inputs):
        result = model(**inputs)
        result.past_key_values.layers[0].keys.mul_(1.1)
        return result

    assert verify(model, lambda **inputs: model(**inputs), [sample])
    report = verify(model, spoils_the_cache, [sample])
    assert "layers[0].keys" in report.problems[0]
    assert "float64" in report.judged_by


def test_state_may_drift_by_rounding_over_many_samples():
    class Decays(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.step = step
            self.register_buffer("total", torch.zeros(256, dtype=torch.bfloat16))

        def forward(self, x):
            return self.total.copy_(self.step(self.total, x))

    samples = list(rand(60, 256, dtype=torch.bfloat16))
    honest = Decays(lambda total, x: total + x / 3)
    assert verify(Decays(lambda total, x: (total * 3 + x) / 3), honest, samples)


def test_no_engine_is_said_first_and_fails_when_strict(monkeypatch):
    model = as_module(lambda x: x.logcumsumexp(0))
    compiled = compile_model(model, (X,))
    report = verify(model, compiled, X)
    assert report
    assert "no TensorRT engine was built" in str(report).splitlines()[0]
    monkeypatch.setenv("TRT_PATCHES_STRICT", "1")
    assert verify(model, compiled, X).problems == ["no TensorRT engine was built"]
    model = as_module(lambda x: x + 1)
    assert verify(model, compile_model(model, (X,)), X)


def test_a_comparison_of_ones_own():
    def top_1(expected, actual):
        return expected.argmax(-1) == actual.argmax(-1)

    assert verify(torch.exp, torch.sigmoid, X, compare=top_1)
    assert "top_1 says" in verify(torch.exp, torch.neg, X, compare=top_1).problems[0]
    assert "not close" in str(verify(torch.exp, torch.neg, X, compare=torch.testing.assert_close))
    assert "far off" in str(verify(torch.exp, torch.exp, X, compare=lambda a, b: "far off"))
    assert not verify(torch.exp, torch.exp_, X, compare=top_1), "the input still counts"
