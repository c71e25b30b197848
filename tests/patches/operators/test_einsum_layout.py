import pytest
import torch
from support.harness import GPU, check, compile_model, is_applied, loose, rand, seen, upstream
from support.plans import misreads_a_transpose
from torch import nn

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("einsum_layout"), reason="not needed here")


class Projections(nn.Module):
    def __init__(self, layout):
        super().__init__()
        self.weights, self.layout = nn.Parameter(rand(3, 64, 4, 16).half() / 16), layout

    def forward(self, x):
        rows, columns = self.layout, self.layout.replace("i", "j")
        q, k, v = (torch.einsum(f"ibh,hnd->{rows}", x, weight) for weight in self.weights)
        scores = torch.einsum(f"{rows},{columns}->bnij", q, k)
        return torch.einsum(f"bnij,{columns}->ibnd", scores.softmax(3), v)


SAMPLES = [(rand(*sizes, 64).half(),) for sizes in ((24, 3), (7, 1), (64, 4))]
SIZES = ({0: loose(), 1: loose(1, 4)},)


@pytest.mark.parametrize("layout", ["ibnd", "inbd", "indb", "bnid"])
@pytest.mark.skipif(not upstream.does("transposed storage of products"), reason="it is newer")
@pytest.mark.sample(2)
def test_projections_of_one_tensor(layout):
    assert not misreads_a_transpose(check(Projections(layout), SAMPLES, SIZES, ours="permute"))


@pytest.mark.skipif(not upstream.does("transposed storage of products"), reason="it is newer")
@pytest.mark.skipif(GPU, reason="there `check` shows the wrong values")
def test_tensorrt_misreads_them_otherwise():
    trt_patches.apply(skip="einsum_layout")
    assert misreads_a_transpose(compile_model(Projections("ibnd"), SAMPLES[0], SIZES))


@pytest.mark.skipif(not upstream.at_least("2.15"), reason="the workaround is newer")
def test_upstreams_heads_of_one_batch_stay_apart(monkeypatch):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(64, 4).half()

        def forward(self, x):
            return self.attention(x + 1, x + 1, x)[0]

    monkeypatch.setitem(
        upstream.hook("split_heads").__globals__, "_has_the_attention_bug", lambda: 1
    )
    check(Attends(), [(rand(n, 1, 64).half(),) for n in (12, 5)], [{0: loose()}], atol=0.01)
    stocks = [x for x in seen.of_kind("SHUFFLE") if "permute_default" in x.name]
    assert len(stocks) == 3
    assert not any("trt_patches" in layer.name for layer in stocks)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_scaled_scores_of_static_sizes_do_not_crash_the_builder(dtype):
    def model(q, k):
        return torch.einsum("bid,bjd->bij", q, k) * 0.25

    exact = [rand(2, 32, 64).mul(4).round().to(dtype) for _ in "qk"]
    check(model, [[x / 4 for x in exact]], ours="permute")


@pytest.mark.parametrize("batch", [1, 2])
def test_merging_a_single_head_does_not_crash_the_builder(batch):
    def model(x):
        y = (x @ x.mT).transpose(1, 2).flatten(2) * 2
        y[..., -1] = 0.5
        return y

    check(model, [(rand(batch, 1, 8, 64).half(),)], ours="permute")
