import io
import runpy

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, GPU, OPTIONS, as_module, check, dim, python, torch_tensorrt
from support.saving import load, save
from torch import nn

import trt_patches
from trt_patches.patches.engines.cuda_graphs.obstacles import obstacle
from trt_patches.pipeline.outline import outline

GOOD = torch.ones(3, 4, device=DEVICE)
WAITING = {
    "a truth value": lambda y: torch._check((y > 0).all().item()),
    "a count": lambda y: torch._check((y < 0).sum().item() == 0),
    "all of a tensor": lambda y: torch._check_tensor_all(y > 0),
    "a count and a size": lambda y: torch._check((y > 0).sum().item() >= y.shape[0]),
    "a maximum": lambda y: torch._check(max((y > 0).sum().item(), 3) > 3),
    "a minimum": lambda y: torch._check(min(y.shape[0], (y > 0).sum().item()) > 1),
    "two numbers": lambda y: torch._check((y > 0).sum().item() > (y < 0).sum().item() + 1),
}
ASYNCHRONOUS = {
    "with no message": lambda y: torch._assert_async((y > 0).all()),
    "with a message": lambda y: torch._assert_async((y > 0).all(), "it is negative"),
}
CHECKS = WAITING | ({} if GPU else ASYNCHRONOUS)  # on a GPU, their failure would break CUDA


class Root(nn.Module):
    def __init__(self, check):
        super().__init__()
        self.check = check

    def forward(self, x):
        self.check(y := x * 4)
        return y.sqrt()


def compiled_of(model, **options):
    spec = torch_tensorrt.Input(min_shape=(2, 4), opt_shape=(3, 4), max_shape=(8, 4))
    return torch_tensorrt.compile(as_module(model), inputs=[spec], **OPTIONS | options)


def assert_it_checks(module, said="of the model has failed at .*test_assertions.py"):
    with pytest.raises(RuntimeError, match=said):
        module(-GOOD)
    assert module(GOOD[:2]).tolist() == [[2] * 4] * 2


@pytest.mark.parametrize("name", CHECKS)
def test_a_check_stays_after_one_engine_and_in_a_saved_program(name):
    compiled = compiled_of(Root(CHECKS[name]))
    assert outline([compiled]).engines == 1
    assert_it_checks(compiled)
    save(compiled, file := io.BytesIO())
    assert_it_checks(load(io.BytesIO(file.getvalue())))
    with trt_patches.disabled():
        assert_it_checks(load(io.BytesIO(file.getvalue())))


@pytest.mark.parametrize(
    "options",
    [{"min_block_size": 9}, {"require_full_compilation": True}, {"enable_autocast": True}],
    ids=str,
)
def test_with_other_options(options):
    low = {"autocast_low_precision_type": torch.float16} if "enable_autocast" in options else {}
    assert_it_checks(compiled_of(Root(WAITING["two numbers"]), **options, **low))


@pytest.mark.parametrize("name", [*CHECKS][:1] + [*CHECKS][-1:])
def test_inside_no_grad(name):
    with torch.enable_grad():
        assert_it_checks(compiled_of(Root(torch.no_grad()(CHECKS[name]))))


def test_a_program_can_be_compiled_twice():
    program = torch.export.export(
        Root(WAITING["a count and a size"]), (GOOD,), dynamic_shapes=[{0: dim()}]
    )
    for _ in range(2):
        assert_it_checks(torch_tensorrt.compile(program, inputs=[GOOD], **OPTIONS))


def test_an_assert_in_a_strict_export_waits(tmp_path):
    """Pytest would rewrite an `assert` in this file."""
    (file := tmp_path / "model.py").write_text(
        "def check(y):\n    assert (y > 0).all(), 'it is negative'\n"
    )
    compiled = compiled_of(Root(runpy.run_path(str(file))["check"]), strict=True)
    assert_it_checks(compiled, "a check of the model has failed at .*: it is negative")


def test_a_failed_check_leaves_the_inputs_unwritten():
    def model(x, total):
        WAITING["a truth value"](x)
        return total.add_(x) * 2

    compiled, total = check(model, [(GOOD, GOOD)], frontend="top"), GOOD.clone()
    with pytest.raises(RuntimeError, match="has failed"):
        compiled(-GOOD, total)
    assert torch.equal(total, GOOD)


def test_the_checks_of_a_decomposition_are_dropped():
    def model(x):
        return F.one_hot(x, 5) * 2

    x = torch.arange(4, device=DEVICE)
    decomposed = torch.export.export(as_module(model), (x,)).run_decompositions()
    for given in (as_module(model), decomposed):
        assert "assert" not in torch_tensorrt.compile(given, inputs=[x], **OPTIONS).code


def test_the_hints_of_transformers_are_dropped():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            num_hidden_layers=2, image_size=4, patch_size=2, **sizes
        ),
        text_config=transformers.LlamaConfig(
            num_hidden_layers=1, vocab_size=8, use_cache=False, **sizes
        ),
        image_token_index=7,
    )
    inputs = torch.tensor([[1, 7, 7, 7, 7, 2]], device=DEVICE), torch.randn(1, 3, 4, 4).to(DEVICE)
    program = torch.export.export(as_module(transformers.LlavaModel(config)), inputs)
    assert "_assert_scalar" in program.graph_module.code
    compiled = torch_tensorrt.compile(program, inputs=list(inputs), **OPTIONS)
    assert outline([compiled]).engines == 1
    assert "assert" not in compiled.code


@pytest.mark.gpu
def test_an_asynchronous_assertion_is_replayed_in_the_cuda_graph():
    compiled = compiled_of(Root(ASYNCHRONOUS["with a message"]))
    assert obstacle(compiled, False) is None
    assert obstacle(compiled_of(Root(WAITING["a truth value"])), False)
    script = """
from patches.lowering.test_assertions import *
with torch.no_grad():
    compiled = compiled_of(Root(ASYNCHRONOUS["with a message"]))
    print([compiled(GOOD).sum().item() for _ in range(5)], flush=True)
    compiled(-GOOD).sum().item()
"""
    done = python("-c", script, ok=False)
    assert str([24.0] * 5) in done.stdout
    assert "device-side assert" in done.stderr
