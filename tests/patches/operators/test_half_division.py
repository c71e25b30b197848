import torch
from support.harness import DEVICE, GPU, check, compile_model, dim, is_applied, on_device

import trt_patches


def test_zero_over_a_tiny_half():
    """As in DETR's position embedding, where a column is all padding."""

    def model(mask):
        total = mask.cumsum(1, dtype=torch.float16)
        share = total / (total[:, -1:] + 1e-6) * 6
        return (share[..., None] / torch.arange(1, 33, device=DEVICE).half()).sin()

    samples = [(torch.arange(w).expand(2, h, w) < 3,) for h, w in ((13, 17), (7, 5))]
    patched = is_applied("half_division")
    dynamic = [{1: dim("h"), 2: dim("w")}]
    check(model, samples, dynamic, ours="div" * patched, atol=0.01)
    if GPU:  # the fault is in a kernel
        trt_patches.apply(skip="half_division")
        result = compile_model(model, samples[0], dynamic)(*on_device(samples[0]))
        assert bool(result.isnan().any()) == patched
