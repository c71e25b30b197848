import pytest
import torch
from support.harness import GPU, check, dim, rand
from support.samples import FLOATS, affine

from trt_patches.patching.edits import Edits
from trt_patches.pipeline import change_decompositions


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fused_rms_norm_of_large_and_tiny_values(dtype):
    fused = torch.ops.aten._fused_rms_norm.default
    samples = [
        ((rand(n, 64) * scale).to(dtype), rand(64, dtype=dtype))
        for n, scale in ((4, 3000), (7, 0.01))
    ]

    def model(x, weight):
        eps = torch.finfo(torch.float32).eps if x.dtype == torch.float64 else None
        return fused(x, [64], weight, eps)[0]

    with Edits() as edits:
        if not GPU:  # only a GPU's graph keeps the operator whole by itself
            change_decompositions(edits, {fused: lambda stock: None})
        check(model, samples, [{0: dim()}, None], ours="_fused_rms_norm")


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
def test_rms_norm_module(frontend):
    check(
        affine(torch.nn.RMSNorm([4, 32])).half(),
        [((rand(3, 4, 32) * 3000).half(),)],
        frontend=frontend,
    )
