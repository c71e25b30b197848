"""Faults that leave the network right, and show only when its engine runs."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    DEVICE,
    GPU,
    RELEASE,
    check,
    compile_model,
    dim,
    is_applied,
    on_device,
    rand,
    seen,
    upstream,
)

import trt_patches
from trt_patches.patches.engines import launches

CPP = upstream.hook("features").torch_tensorrt_runtime


def with_an_empty_output(x):
    return x[2:2], x + 1


@pytest.mark.gpu
@pytest.mark.skipif(CPP, reason="the C++ runtime only gets a warning")
def test_an_empty_output_beside_another():
    sample = (rand(6, 4).to(DEVICE),)
    compiled = check(with_an_empty_output, [sample])
    with trt_patches.disabled():
        report = trt_patches.verify(with_an_empty_output, compiled, [(rand(6, 4).to(DEVICE),)])
    assert report.ok == (not is_applied("launches"))


@pytest.mark.gpu
@pytest.mark.skipif(CPP, reason="the C++ runtime only gets a warning")
def test_a_refused_launch_raises(monkeypatch):
    if not is_applied("launches"):
        pytest.skip("this release raises by itself")
    compiled = compile_model(with_an_empty_output, (rand(6, 4),))
    monkeypatch.setattr(launches, "_somewhere", lambda device: torch.empty(0))
    with pytest.raises(RuntimeError, match="could not launch"):
        compiled(rand(6, 4).to(DEVICE))


def test_the_cpp_runtime_gets_a_warning(monkeypatch):
    if not is_applied("launches"):
        pytest.skip("this release binds empty outputs")
    monkeypatch.setattr(launches, "uses_cpp_runtime", lambda engine: True)
    for length in (torch.export.Dim("n", max=64), torch.export.Dim.DYNAMIC):  # no warning
        compile_model(lambda x: (x * 2, x.sum(0)), (rand(6, 4),), [{0: length}])
    with pytest.warns(trt_patches.PatchWarning, match=r"aten.slice.* is empty"):
        compile_model(with_an_empty_output, (rand(6, 4),))


@pytest.mark.parametrize("masked", [False, True])
def test_half_precision_attention_converts_whole(masked):
    def model(x):
        heads = x.transpose(1, 2)
        mask = (x[:, None, :, :1, 0] < 99).expand(-1, 1, 17, 17) if masked else None  # as in ViT
        return F.scaled_dot_product_attention(heads, heads, heads, mask, scale=0.2)

    samples = [(rand(n, 17, 4, 32).half(),) for n in (2, 1, 8)]
    check(model, samples, [{0: dim("batch", 1, 8)}], atol=0.01)
    if not GPU:
        with trt_patches.disabled():
            seen.clear()
            compile_model(model, samples[0])
        assert bool(seen.of_kind("ATTENTION_OUTPUT")) == (RELEASE != "2.11")


def test_zero_over_a_tiny_half():
    """As in DETR's position embedding, where a column is all padding."""

    def model(mask):
        total = mask.cumsum(1, dtype=torch.float16)
        share = total / (total[:, -1:] + 1e-6) * 6
        return (share[..., None] / torch.arange(1, 33, device=DEVICE).half()).sin()

    samples = [(torch.arange(w).expand(2, h, w) < 3,) for h, w in ((13, 17), (7, 5))]
    patched = is_applied("half_division") and not upstream.tensorrt_at_least("1.6")
    dynamic = [{1: dim("h"), 2: dim("w")}]
    check(model, samples, dynamic, ours="div" * patched, atol=0.01)
    if GPU:  # the fault is in a kernel
        trt_patches.apply(skip="half_division")
        result = compile_model(model, samples[0], dynamic)(*on_device(samples[0]))
        assert bool(result.isnan().any()) == patched
