import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, OPTIONS, as_module, rand, torch_tensorrt


def sums_in_chunks(x):
    chunks = F.pad(x, (0, 8 - x.shape[1] % 8)).reshape(x.shape[0], -1, 8)
    size = chunks.shape[-1]
    earlier = torch.ones(size, size, dtype=torch.bool, device=x.device).tril(-1)
    return chunks[..., None].expand(*chunks.shape, size).masked_fill(~earlier, 0).cumsum(-2)


def divides_by_a_size(x):
    return x * (64 // (x.shape[1] // 4))


@pytest.mark.parametrize("model", [sums_in_chunks, divides_by_a_size])
def test_right_at_every_kind_of_length(model):
    spec = torch_tensorrt.Input(min_shape=(2, 7), opt_shape=(2, 24), max_shape=(2, 64))
    compiled = torch_tensorrt.compile(as_module(model), inputs=[spec], **OPTIONS)
    for length in (7, 8, 9, 24, 63):
        x = rand(2, length).to(DEVICE)
        torch.testing.assert_close(compiled(x), model(x))
    acted = "fixed_sizes" in compiled.meta["trt_patches"]["changed_by"]
    assert acted == (model is sums_in_chunks)
