"""locate and repair"""

import ast
import math

import pytest
import torch
from support.harness import (
    DEVICE,
    OPTIONS,
    as_module,
    dim,
    export,
    on_device,
    rand,
    self_checking,
    torch_tensorrt,
    upstream,
)
from torch import nn

import trt_patches
from trt_patches import locate, repair, verify
from trt_patches.patching.edits import Edits

aten = torch.ops.aten
HALF = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
X = rand(4, 8).to(DEVICE)


class Block(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.norm, self.linear, self.faulty = nn.LayerNorm(8), nn.Linear(8, 8), faulty

    def forward(self, x):
        h = self.linear(self.norm(x))
        if self.faulty:
            h = torch.sigmoid(h)  # planted
        return x + h.relu()


def plant(edits, operator):
    """Its converter becomes that of tanh."""
    table = upstream.hook("converters")
    edits.callback(table.__setitem__, operator, table[operator])
    table[operator] = table[aten.tanh.default]


@pytest.fixture
def _sigmoid_is_tanh():
    with Edits() as edits:
        plant(edits, aten.sigmoid.default)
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


def test_locate_is_not_misled_by_bytes():
    def model(image):
        return (image[1:].permute(1, 0).flip(0).float() / 255).sigmoid() * 2

    image = rand(4, 8, dtype=torch.uint8).to(DEVICE)
    with Edits() as edits:
        plant(edits, aten.sigmoid.default)
        found = locate(export(as_module(model), (image,)), image, progress=False, **OPTIONS)
    assert (found.operator, found.also_possible) == ("aten.sigmoid.default", ())


def attend(q, bias):
    return aten._scaled_dot_product_efficient_attention(q, q, q, bias, False)[0] * 2


@pytest.mark.skipif(not upstream.at_least("2.12"), reason="the option is newer")
@pytest.mark.usefixtures("gpu_attention")
def test_an_option_is_blamed_and_dropped():
    inputs = on_device((rand(2, 2, 16, 32).half(), rand(2, 2, 16, 16).half()))
    program = export(as_module(attend), inputs)
    options = OPTIONS | {"attn_bias_is_causal": True, "optimization_level": 2}
    found = locate(program, inputs, progress=False, **options)
    assert (bool(found), found.operator, found.options) == (True, None, ("attn_bias_is_causal",))
    assert "An option is at fault" in str(found)
    assert repair(program, inputs, progress=False, **options).options == OPTIONS | {
        "optimization_level": 2
    }


def test_repair_leaves_a_right_model_alone(capsys):
    module, report, options = repair(export(as_module(Block(True)), (X,)), X, **OPTIONS)
    assert (report.ok, report.pytorch_ops, options) == (True, (), OPTIONS)
    assert module(X).shape == X.shape
    assert capsys.readouterr().err == "repair: build 1, the model: agrees\n"


@pytest.mark.slow
def test_repair_of_two_faults_gives_options_to_paste():
    model = as_module(lambda x: (x.sigmoid() * 2).relu().cos() + x)
    program = export(model, (X,), [{0: dim()}])
    with Edits() as edits:
        plant(edits, aten.sigmoid.default)
        plant(edits, aten.cos.default)
        module, report, options = repair(program, (X,), progress=False, **OPTIONS)
        pasted = ast.literal_eval(repr(options))
        again = torch_tensorrt.dynamo.compile(program, inputs=[X], **pasted)
    assert report.pytorch_ops == ("aten.cos.default", "aten.sigmoid.default")
    assert report.engines
    torch.testing.assert_close((module(X), again(X)), (model(X), model(X)))


@pytest.mark.usefixtures("_sigmoid_is_tanh")
def test_a_module_and_its_ranges_are_enough_and_the_self_check_hides_nothing():
    model = as_module(Block(True))
    spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(16, 8))
    with self_checking():
        found = locate(model, [spec], progress=False, **OPTIONS)
        module, report, options = repair(model, arg_inputs=[spec], progress=False, **OPTIONS)
        again = torch_tensorrt.compile(model, inputs=[spec], **options)
    assert (found.operator, found.avoided) == ("aten.sigmoid.default", True)
    assert (len(report.samples), report.pytorch_ops) == (4, ("aten.sigmoid.default",))
    x = rand(16, 8).to(DEVICE)
    torch.testing.assert_close((module(x), again(x)), (model(x), model(x)), atol=1e-2, rtol=0)


def test_repair_keeps_only_the_overflowing_layers_in_float32():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.LayerNorm(8), nn.Linear(8, 8))
    model[1].weight.mul_(1e3)
    model[0].weight.mul_(1e3)
    program, options = export(as_module(model), (X,)), OPTIONS | HALF
    assert not verify(program, torch_tensorrt.dynamo.compile(program, inputs=[X], **options))
    result = repair(program, X, progress=False, **options)
    assert result.options == options | {"autocast_excluded_nodes": {"1$", "2$"}}
    assert (result.report.ok, result.report.pytorch_ops) == (True, ())


def test_repair_raises_with_what_it_found():
    def model(cache, x):
        cache[1:3].copy_(x[:2] + 1)
        return x * 2

    inputs = on_device((X, X))
    program = export(as_module(model), inputs)
    with (
        trt_patches.disabled(),
        pytest.raises(trt_patches.VerificationError, match=r"(?s)input\[0\].*copy_"),
    ):
        repair(program, inputs, progress=False, **OPTIONS)


def test_bad_arguments():
    program = export(as_module(Block(True)), (X,))
    for function in (locate, repair):
        with pytest.raises(TypeError, match=r"torch\.export"):
            function("model.pt2", (X,))
        with pytest.raises(TypeError, match="needs the model's inputs"):
            function(program)
        with pytest.raises(ValueError, match="rtol"):
            function(program, (X,), rtol=-1)
        with pytest.raises(ValueError, match="enabled_precisions"):
            function(program, (X,), enabled_precisions={"fp17"}, progress=False)
