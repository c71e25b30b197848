"""What is compiled with the patches loads without them."""

import pytest
import torch
from support.harness import (
    GPU,
    as_module,
    compile_model,
    on_device,
    python,
    rand,
    torch_tensorrt,
    upstream,
)

LOAD = """
import importlib, sys, torch
loader = importlib.import_module("torch_tensorrt" if torch.cuda.is_available() else "torch.export")
module, calls = loader.load(sys.argv[1]).module(), torch.load(sys.argv[2])
for inputs, after, output in calls:
    torch.testing.assert_close((module(*inputs), inputs), (output, after))
assert "trt_patches" not in sys.modules
"""


class Step(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(4)
        self.register_buffer("total", torch.zeros(2, 4))

    def forward(self, cache, rows, x):
        cache[1, :, rows] = self.norm(x)
        cache[0, :, 1:3] = x
        self.total += x[0]
        return cache[1].cumsum(1) + self.total[:, None]


def sample():
    return rand(2, 2, 8, 4), torch.tensor([5, 1]), rand(2, 2, 4)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.sample(1)
def test_a_saved_program_runs_and_writes_in_a_process_without_the_patches(legacy, tmp_path):
    """With no GPU, PyTorch runs in the engines' place, which still shows the writes."""
    if not upstream.hook("features").torch_tensorrt_runtime:
        pytest.skip("needs Torch-TensorRT's C++ runtime")
    eager, calls = as_module(Step()), []
    for _ in range(3):
        inputs = sample()
        after = on_device(inputs)
        calls.append((on_device(inputs), after, eager(*after)))
    torch.save(calls, tmp_path / "calls.pt")
    compiled = compile_model(Step(), sample(), min_block_size=1 if GPU else 1000)
    settings = {"retrace": False, "use_legacy_exporter": True} if legacy else {}
    torch_tensorrt.save(compiled, str(tmp_path / "model.ep"), **settings)
    python("-c", LOAD, tmp_path / "model.ep", tmp_path / "calls.pt")


@pytest.mark.skipif(GPU, reason="the test above covers it")
def test_a_compiled_module_holds_nothing_of_ours():
    compiled = compile_model(
        Step(), sample(), enable_autocast=True, autocast_low_precision_type=torch.float16
    )
    settings = [vars(m.settings) for m in compiled.children() if hasattr(m, "settings")]
    assert settings
    assert "trt_patches" not in compiled.code + repr(settings)
