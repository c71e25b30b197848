"""Faults are planted as converters, which add real layers to the real network."""

import math

import pytest
import torch
from support.harness import (
    FRONTENDS,
    OPTIONS,
    as_module,
    compile_model,
    dim,
    evaluator,
    export,
    on_device,
    rand,
    torch_tensorrt,
    upstream,
)
from torch import nn

import trt_patches
from trt_patches import ConversionError, PatchWarning
from trt_patches.diagnose.placement import placement
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import override_converter

aten, trt = torch.ops.aten, evaluator.trt


def raises(net, x):
    raise AssertionError("planted")


def logs_an_error(net, x):
    layer = net.add_unary(x, trt.UnaryOperation.SIN)
    layer.set_input(7, x)
    return layer.get_output(0)


def gives_another_shape(net, x):
    return net.add_reduce(x, trt.ReduceOperation.SUM, 1 << 1, True).get_output(0)


def gives_another_type(net, x):
    return net.add_cast(x, trt.float16).get_output(0)


def fails_the_build(net, x):
    """A false assertion, which only the builder sees, and under no node's name."""
    size = net.add_shape(x).get_output(0)
    never = net.add_elementwise(size, size, trt.ElementWiseOperation.LESS).get_output(0)
    net.add_assertion(never, "planted")
    return net.add_identity(x).get_output(0)


def check(model, samples, sizes=None, *, pytorch, atol, **options):
    """As the harness's, but TensorRT may log errors."""
    compiled = compile_model(model, samples[0], sizes, **options)
    report = trt_patches.verify(
        as_module(model), compiled, list(map(on_device, samples)), atol=atol
    )
    report.raise_if_failed()
    assert [op.split(".")[1] for op in report.pytorch_ops] == pytorch
    return compiled


FAULTS = [raises, logs_an_error, gives_another_shape, gives_another_type, fails_the_build]
SAMPLES, SIZES = [(rand(n, 4),) for n in (6, 3)], [{0: dim()}]


@pytest.fixture
def plant():
    """Makes the converter of sin faulty, for the nodes that are picked."""
    with Edits() as edits:

        def planted(fault, picks=lambda node: True):
            def converter(ctx, target, args, kwargs, name):
                return fault(ctx.net, args[0])

            override_converter(
                edits, aten.sin.default, converter, lambda n, _: picks(n), lambda n: not picks(n)
            )

        yield planted


@pytest.fixture
def builds():
    """The number of nodes in each network that reached the builder."""
    counts = []

    def count(inner, owner, *args, **kwargs):
        counts.append(len(owner.module.graph.nodes))
        return inner(owner, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("builder_config"), count)
        yield counts


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.arange(4.0))

    def forward(self, x):
        y = x * self.scale
        return {"y": y, "z": (y.sin() * self.scale).cumsum(0) + x.shape[0]}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.sample(8)
def test_just_that_node_runs_in_pytorch(fault, frontend, plant):
    plant(fault)
    sizes = True if frontend == "torch.compile" else SIZES
    said = (
        r"(?s)aten.sin.default\(float32\[s\d+, \w+\]\): .+"
        r"torch_executed_ops=\{'torch.ops.aten.sin.default'\}"
    )
    with pytest.warns(PatchWarning, match=said) as caught:
        check(
            Model(),
            SAMPLES,
            sizes,
            frontend=frontend,
            pytorch=["sin"],
            pass_through_build_failures=False,
            atol=1e-5,
        )
    assert len([w for w in caught if w.category is PatchWarning]) == 1


def test_other_uses_of_the_operator_stay_in_engines(plant, builds):
    def model(x):
        for _ in range(5):
            x = x.sin() * 2
        return x

    plant(raises, lambda node: node.name in ("sin_1", "sin_3"))
    with pytest.warns(PatchWarning, match=r"(?s)sin_1 = .*planted.*sin_3 = "):
        compiled = check(model, SAMPLES, SIZES, pytorch=["sin"], atol=1e-4)
    assert placement(compiled, None).engines == len(builds) == 3
    assert not any(
        list(part.children()) for name, part in compiled.named_children() if "gpu" in name
    )


def test_engines_that_were_built_are_not_built_again(plant, builds):
    plant(raises)
    with pytest.warns(PatchWarning):
        check(
            lambda x: ((x * 0.5).logcumsumexp(0) * 2).sin() + 1,
            SAMPLES,
            SIZES,
            pytorch=["logcumsumexp", "sin"],
            atol=1e-5,
        )
    assert len(builds) == 3


def test_a_build_that_names_no_node_is_bisected(plant, builds):
    def model(x):
        for step in range(32):
            x = x.sin() if step == 20 else x + 1
        return x

    plant(fails_the_build)
    with pytest.warns(PatchWarning, match="aten.sin"):
        check(model, SAMPLES, SIZES, pytorch=["sin"], atol=1e-4)
    assert len(builds) <= 1 + math.log2(32) + 2


def test_a_write_survives(plant):
    def model(x):
        x[1:3] = x[:2].sin()
        return x * 2

    plant(raises)
    with pytest.warns(PatchWarning):
        check(model, SAMPLES[:1], pytorch=["sin"], atol=1e-5)


@pytest.mark.parametrize("fault", [raises, gives_another_type, fails_the_build])
@pytest.mark.parametrize(
    "how", ["require_full_compilation", "pass_through_build_failures", "strict", "serialized"]
)
def test_what_still_raises(how, fault, plant, monkeypatch):
    plant(fault)
    monkeypatch.setenv("TRT_PATCHES_STRICT", str(how == "strict"))
    inputs = on_device(SAMPLES[0])
    program = export(as_module(lambda x: x.sin() * 2), inputs, SIZES)
    dynamo = torch_tensorrt.dynamo
    entry = (
        dynamo.convert_exported_program_to_serialized_trt_engine
        if how == "serialized"
        else dynamo.compile
    )
    with pytest.raises(ConversionError):
        entry(program, inputs=list(inputs), **OPTIONS, **{how: True} if "_" in how else {})


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError, KeyboardInterrupt])
def test_what_is_never_swallowed(error, plant):
    def fault(net, x):
        raise error("planted")

    plant(fault)
    with pytest.raises(error):
        compile_model(lambda x: x.sin() * 2, SAMPLES[0])


@pytest.mark.gpu
@pytest.mark.skipif(
    not upstream.hook("features").torch_tensorrt_runtime, reason="needs the C++ runtime"
)
@pytest.mark.parametrize("retrace", [False, True])
def test_the_result_can_be_saved(retrace, plant, tmp_path):
    plant(raises)
    inputs, path = on_device(SAMPLES[0]), str(tmp_path / "model.ep")
    with pytest.warns(PatchWarning):
        compiled = compile_model(lambda x: (x * 2).sin() + 1, inputs)
    torch_tensorrt.save(compiled, path, arg_inputs=inputs, retrace=retrace)
    torch.testing.assert_close(torch_tensorrt.load(path).module()(*inputs), compiled(*inputs))


def test_a_missing_converter_is_still_upstreams_error_too():
    inputs = on_device(SAMPLES[0])
    convert = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine
    with pytest.raises(upstream.hook("unsupported"), match="logcumsumexp") as caught:
        convert(
            export(as_module(lambda x: x.logcumsumexp(0)), inputs), inputs=list(inputs), **OPTIONS
        )
    assert isinstance(caught.value, ConversionError)


def test_the_parts_are_laid_out_as_stock_lays_them_out(plant):
    """Saving depends on it."""
    plant(raises)
    with pytest.warns(PatchWarning):
        compiled = compile_model(lambda x: (x * 2).sin() + 1, SAMPLES[0])
    calls = [node for node in compiled.graph.nodes if node.op == "call_module"]
    assert [node.name[:11] for node in calls] == ["_run_on_acc", "_run_on_gpu", "_run_on_acc"]
    assert all(node.name == node.target for node in calls)
    assert [len(node.meta["val"]) for node in calls[::2]] == [1, 1]


def test_a_bug_of_ours_is_not_blamed_on_tensorrt(monkeypatch):
    monkeypatch.setattr("trt_patches.patches.operators.sort._keys", None)
    with pytest.warns(PatchWarning, match=r"(?s)failure in trt_patches.*a bug in trt_patches"):
        compile_model(lambda x: x.sort().values * 2, (rand(4, 4),))


def test_an_option_that_the_builder_refuses_is_not_blamed_on_a_node():
    trt_patches.apply(skip="options")
    with pytest.raises(TypeError, match="set_memory_pool_limit"):
        compile_model(torch.relu, (rand(4, 4),), workspace_size=4e9)
