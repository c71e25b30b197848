import pytest
import torch
from support import saving
from support.harness import DEVICE, compile_model, rand


def rotary(x):
    with torch.autocast(x.device.type, enabled=False):
        places = torch.arange(1000.0, 1004.0, device=x.device)[:, None]
        angles = places @ torch.full((1, 4), 0.1, device=x.device)
        return angles + x, x @ x.t()


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16)


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
def test_a_block_that_turns_it_off_stays_in_float32(frontend):
    model, x = rotary, rand(4, 4).to(DEVICE)
    with autocast():
        compiled = compile_model(model, (x,), frontend=frontend, min_block_size=99)
        torch.testing.assert_close(compiled(x), model(x))
        assert torch.is_autocast_enabled(DEVICE)


def test_a_part_in_pytorch_gives_an_engine_the_type_that_it_was_compiled_for():
    def model(x):
        return (x @ x).sin()

    x, products = rand(4, 4).to(DEVICE), {torch.ops.aten.mm.default, torch.ops.aten.matmul.default}
    compiled, want = compile_model(model, (x,), torch_executed_ops=products), model(x)
    for module in compiled, saving.reloaded(compiled):
        with autocast():
            torch.testing.assert_close(module(x), want)
            with pytest.raises(ValueError, match="axis 0 must be 4"):
                module(x[:2])
            assert torch.is_autocast_enabled(DEVICE)
