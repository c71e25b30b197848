"""verify and locate"""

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
from trt_patches import locate, verify
from trt_patches.patching.edits import Edits

X = rand(4, 8).to(DEVICE)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += x[0]
        x.mul_(2)
        return {"y": x.cumprod(0) + self.total}


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
def test_a_right_model_passes_and_nothing_is_changed(frontend):
    model, x = as_module(Stateful()), X.clone()
    compiled = compile_model(model, (x,), frontend=frontend)
    report = verify(model, compiled, [(x,), (x + 1,)])
    assert report, report
    assert (report.pytorch_ops, "cumsum" in report.patches) == (("aten.cumprod.default",), True)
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
    with pytest.raises(ValueError, match="exported program"):
        verify(torch.relu, torch.relu, X, sizes=True)
    with pytest.raises(TypeError, match=r"torch\.export"):
        locate(Stateful(), (X,))


def test_other_sizes_of_an_exported_program():
    half = dim("half", 2, 20)
    program = export(
        as_module(lambda x, y: x[::2].cumsum(0) + y), (X, X[:2]), [{0: 2 * half}, {0: half}]
    )
    compiled = torch_tensorrt.dynamo.compile(program, inputs=[X, X[:2]], **OPTIONS)
    report = verify(program, compiled)
    assert report, report
    assert [s.inputs.split("]")[0] for s in report.samples] == [
        f"float32[{n}, 8" for n in (4, 4, 40, 22)
    ]
    assert not verify(program, lambda x, y: compiled(x, y) + (len(x) == 40))


def test_a_size_at_which_the_indices_are_invalid_is_skipped():
    program = export(
        as_module(lambda x, i: x[i]), on_device((X, torch.tensor([3]))), [{0: dim()}, None]
    )
    report = verify(program, program.module())
    assert report
    assert [s.label for s in report.samples if s.skipped] == ["smallest"]


class Block(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.norm, self.linear, self.faulty = nn.LayerNorm(8), nn.Linear(8, 8), faulty

    def forward(self, x):
        h = self.linear(self.norm(x))
        if self.faulty:
            h = torch.sigmoid(h)  # planted
        return x + h.relu()


@pytest.fixture
def _sigmoid_is_tanh():
    table, aten = upstream.hook("converters"), torch.ops.aten
    with Edits() as edits:
        edits.callback(table.__setitem__, aten.sigmoid.default, table[aten.sigmoid.default])
        table[aten.sigmoid.default] = table[aten.tanh.default]
        yield


@pytest.mark.usefixtures("_sigmoid_is_tanh")
def test_locate_finds_a_planted_fault_in_12_layers(capsys):
    program = export(as_module(nn.Sequential(*(Block(n == 7) for n in range(12)))), (X,))
    before = str(program)
    found = locate(program, (X,), **OPTIONS)
    assert (found.operator, found.module_path) == ("aten.sigmoid.default", "7")
    assert found.source.startswith(__file__)
    assert found.code.endswith("# planted")
    assert (found.torch_executed_ops, found.avoided) == (("torch.ops.aten.sigmoid.default",), True)
    assert found.builds <= math.ceil(math.log2(49)) + 3
    assert capsys.readouterr().err.count("locate: build") == found.builds
    assert str(program) == before


def test_locate_finds_nothing_in_a_right_model():
    found = locate(export(as_module(Block(True)), (X,)), X, progress=False, **OPTIONS)
    assert (bool(found), found.builds) == (False, 1)


def test_locate_finds_a_lost_write():
    def model(cache, x):
        y = x.relu() + 1
        cache[1:3].copy_(y[:2])
        return y * 2

    inputs = on_device((X, X))
    with trt_patches.disabled():
        found = locate(export(as_module(model), inputs), inputs, progress=False, **OPTIONS)
    assert (found.operator, found.avoided) == ("aten.copy_.default", False)
    assert "input[0]" in found.problem


def test_locate_finds_the_operator_that_fails_the_build():
    x = rand(2, 7, 4).to(DEVICE)
    program = export(
        as_module(lambda x: (x.relu() + 1)[:, -1:].sin() * 2), (x,), [{0: dim("b"), 1: dim()}]
    )
    with trt_patches.disabled():
        found = locate(program, (x,), progress=False, **OPTIONS)
    assert found.operator == "aten.slice.Tensor"
