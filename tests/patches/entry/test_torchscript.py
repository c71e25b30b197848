"""Traced and scripted modules, called as their users call them."""

import warnings

import pytest
import torch
from support.harness import DEVICE, GPU, OPTIONS, TARGET, rand, seen, torch_tensorrt, upstream
from torch import nn

import trt_patches
from trt_patches.patches.entry import torchscript
from trt_patches.patching.edits import Edits

pytestmark = pytest.mark.filterwarnings("ignore:.*is an old option")
FRONTEND = upstream.hook("features").torchscript_frontend


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.LayerNorm(16), nn.ReLU(inplace=True))

    def forward(self, rows, x):
        canvas = torch.zeros([x.shape[0], 5000, 16], device=x.device)
        canvas[:, rows.long()] = self.body(x.view(1, -1, 16))[:, rows.long()]
        return canvas


def sample():
    return torch.randperm(5000)[:25].int().to(DEVICE), rand(1, 5000 * 16).to(DEVICE)


def traced(how=torch.jit.trace):
    model = Rows().to(DEVICE).eval()
    return model, how(model, sample())


@pytest.mark.parametrize(
    "how", [torch.jit.trace, lambda m, _: torch.jit.script(m)], ids=["traced", "scripted"]
)
@pytest.mark.parametrize("name", ["inputs", "input_signature"])
@pytest.mark.parametrize(
    "in_pytorch", [[], ["aten::index", "aten::index_put_"]], ids=["engine", "split"]
)
@pytest.mark.sample(4)
def test_rows_are_written_at_the_default_ir(how, name, in_pytorch, tmp_path):
    model, module = traced(how)
    compiled = torch_tensorrt.compile(
        module,
        **{name: sample()},
        truncate_long_and_double=True,
        torch_executed_ops=in_pytorch,
        enabled_precisions={torch.float},
        allow_shape_tensors=True,
        device={"gpu_id": 0},
        **TARGET,
    )
    assert "native_layer_norm" in seen.converted
    assert ("index_put" in seen.converted) == (not in_pytorch)
    if FRONTEND and GPU:
        torch.jit.save(compiled, tmp_path / "model.ts")
        compiled = torch.jit.load(tmp_path / "model.ts")
    inputs = sample()
    torch.testing.assert_close(compiled(*inputs), model(*inputs))


def test_a_nested_signature_with_ranges():
    class Pair(nn.Module):
        def forward(self, pair: tuple[torch.Tensor, torch.Tensor], z):
            return nn.functional.layer_norm(pair[0].float(), [8]).half() - pair[1] * z

    def inputs(n):
        x, y, z = (rand(rows, 8).half().to(DEVICE) for rows in (n, 1, 1))
        return (x * 3000, y), z

    ranged = torch_tensorrt.Input(
        min_shape=(1, 8), opt_shape=(4, 8), max_shape=(9, 8), dtype=torch.half
    )
    fixed = torch_tensorrt.Input((1, 8), dtype=torch.half)
    compiled = torch_tensorrt.compile(
        torch.jit.trace(Pair(), inputs(4)),
        input_signature=((ranged, fixed), fixed),
        enabled_precisions={torch.float, torch.half},
        **TARGET,
    )
    assert seen.layers
    for given in map(inputs, (1, 9)):
        torch.testing.assert_close(compiled(*given), Pair()(*given), rtol=0, atol=0.01)


@pytest.mark.parametrize("ir", ["default", "dynamo"])
def test_a_traced_function(ir):
    x = rand(4, 4).to(DEVICE)
    function = torch.jit.trace(lambda x: x.long().cumsum(0), (x,))
    compiled = torch_tensorrt.compile(function, ir=ir, inputs=[x], **OPTIONS)
    assert torch.equal(compiled(x), function(x))
    assert "cumsum" in seen.converted


@pytest.fixture
def old_frontend():
    """Stands at the door of the TorchScript frontend, which needs a GPU."""

    def stop(inner, /, **call):
        return "old frontend" if call.get("ir", "default") != "dynamo" else inner(**call)

    with Edits(rank=1) as edits:
        edits.intercept(upstream.hook("compile"), stop)
        yield


@torch.jit.script
def doubled_until_large(x):
    while bool(x.sum() < 100):
        x = x * 2
    return x


@pytest.mark.usefixtures("old_frontend")
def test_a_module_that_cannot_be_converted():
    def attempt():
        return torch_tensorrt.compile(doubled_until_large, inputs=[torch.ones(3, device=DEVICE)])

    if FRONTEND:
        with pytest.warns(trt_patches.PatchWarning, match="goes to the TorchScript frontend"):
            assert attempt() == "old frontend"
    else:
        with pytest.raises(ValueError, match=r"compile the original nn\.Module"):
            attempt()


@pytest.mark.usefixtures("old_frontend")
def test_an_explicit_ts_stays_and_warns_once():
    torchscript._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch_tensorrt.compile(traced()[1], ir="ts", inputs=sample()) == "old frontend"
    [warning] = [w for w in caught if w.category is trt_patches.PatchWarning]
    assert "none of the patches" in str(warning.message)
