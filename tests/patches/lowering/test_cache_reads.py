import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    as_module,
    check,
    compile_model,
    dim,
    is_applied,
    loose,
    on_device,
    rand,
    seen,
    upstream,
)
from torch import nn
from transformers.integrations.sdpa_attention import repeat_kv

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("cache_reads"), reason="not needed here")
LENGTH = 512


def sample(*positions, batch=2, length=LENGTH, dtype=torch.float16):
    """The caches, the query, the new key and value, and where they go."""
    tokens = len(positions)
    sizes = ((2, length), (2, length), (4, tokens), (2, tokens), (2, tokens))
    tensors = (rand(batch, heads, rows, 16, dtype=dtype) for heads, rows in sizes)
    return (*tensors, torch.tensor(positions))


def assign(cache, at, new):
    cache[:, :, at] = new


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, repeat_kv(k, 2), repeat_kv(v, 2), mask)


def ungrouped(q, k, v, mask):
    return F.scaled_dot_product_attention(q[:, ::2], k, v, mask)


def spelt_out(q, k, v, mask):
    scores = (q @ repeat_kv(k, 2).transpose(2, 3) / 4).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ repeat_kv(v, 2)


def step(write=assign, attend=fused):
    def run(keys, values, q, k, v, at):
        write(keys, at, k)
        write(values, at, v)
        length = keys.shape[2]
        visible = torch.arange(length, device=q.device) <= at[:, None] % length
        return attend(q, keys, values, visible)

    return run


def rewrites(compiled):
    return "cache_reads" in compiled.meta["trt_patches"]["changed_by"]


def assign_slice(cache, at, new):
    cache[:, :, 127 : 127 + new.shape[2]] = new


def assign_last(cache, at, new):
    cache[:, :, -1] = new[:, :, 0]


def assign_broadcast(cache, at, new):
    cache[:, :, at.int()] = new[0, 0]


WRITES = {
    "indexing": assign,
    "index_copy_": lambda cache, at, new: cache.index_copy_(2, at, new),
    "slice": assign_slice,
    "select": assign_last,
    "broadcast": assign_broadcast,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 2)])
@pytest.mark.sample(3)
def test_each_way_to_write(write, batch, tokens):
    starts = (0, 127, LENGTH - tokens)
    samples = [sample(*range(n, n + tokens), batch=batch) for n in starts]
    assert rewrites(check(step(WRITES[write]), samples))
    assert not seen.of_kind("SCATTER", "KV_CACHE_UPDATE")


@pytest.mark.usefixtures("gpu_attention")
@pytest.mark.parametrize("frontend", ["top", "torch.compile"])
@pytest.mark.parametrize("attend", [fused, spelt_out])
def test_each_way_to_attend(attend, frontend):
    check(step(attend=attend), [sample(5, 300), sample(-1, 0)], frontend=frontend)
    assert not seen.of_kind("SCATTER")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_types(dtype):
    tf32 = 4e-3 if dtype == torch.float32 else None
    assert rewrites(check(step(), [sample(n, dtype=dtype) for n in (3, 400)], atol=tf32))


@pytest.mark.parametrize(
    ("length", "attend"),
    [(257, fused), (1000, fused), (514, fused), (257, ungrouped), (1000, ungrouped)],
)
@pytest.mark.sample(2)
def test_lengths_that_blocks_do_not_suit(length, attend):
    samples = [sample(n, length=length) for n in (0, length - 1)]
    assert rewrites(check(step(attend=attend), samples))


def test_dynamic_batch_and_tokens():
    batch, tokens = dim("batch", 1, 8), dim("tokens", 1, 4)
    sizes = [*[{0: batch}] * 2, *[{0: batch, 2: tokens}] * 3, {0: tokens}]
    samples = [sample(3, 4), sample(200, batch=1), sample(126, 127, 128, 511, batch=8)]
    assert rewrites(check(step(), samples, sizes))


def test_heads_that_are_repeated_once():
    def attend(q, k, v, mask):
        k, v = (t[:, :, None].expand(-1, -1, 1, -1, -1).flatten(1, 2) for t in (k, v))
        return F.scaled_dot_product_attention(q[:, :2], k, v, mask)

    assert rewrites(check(step(attend=attend), [sample(300)]))


def test_a_dynamic_length():
    sizes = [*[{2: loose(8, 1024)}] * 2, *[None] * 4]
    assert rewrites(
        check(step(), [sample(3), sample(7, length=8), sample(999, length=1000)], sizes)
    )


@pytest.mark.parametrize("attend", [fused, spelt_out])
def test_what_was_overwritten_leaves_no_trace(attend):
    """Nor does writing the same twice count twice."""
    keys, values, q, k, v, at = sample(130, 7, 130)
    keys[:, :, at], values[:, :, at] = torch.nan, torch.inf
    k[:, :, 2], v[:, :, 2] = k[:, :, 0], v[:, :, 0]
    assert rewrites(check(step(attend=attend), [(keys, values, q, k, v, at)]))


@pytest.mark.parametrize("hidden", [None, -torch.inf, torch.finfo(torch.float16).min])
def test_masks_that_hide_whole_blocks_or_rows(hidden):
    def run(keys, values, q, k, v, at, mask):
        keys[:, :, at], values[:, :, at] = k, v
        return F.scaled_dot_product_attention(q, keys, values, mask, scale=0.3, enable_gqa=True)

    mask = rand(2, 4, 1, LENGTH, dtype=torch.bool)
    mask[..., :300] = False
    if hidden in (None, -torch.inf):
        mask[0, 1] = False
    if hidden:
        mask = torch.where(mask, rand(*mask.shape), hidden).half()
    assert rewrites(check(run, [(*sample(310), mask)]))


def test_products_beyond_float16():
    keys, values, q, k, v, at = sample(9)
    q[..., 0], k[..., 0], keys[..., 0] = 300, 300, 0
    assert rewrites(check(step(), [(keys, values, q, k, v, at)]))


class Stacked(nn.Module):
    """One buffer for all layers, with positions before heads, of which the front is read."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", rand(4, 2, LENGTH, 2, 16).half())

    def forward(self, x, at):
        for layer in (0, 2):
            self.cache[layer][:, at], self.cache[layer + 1][:, at] = x, -x
            k, v = (self.cache[n][:, :384].transpose(1, 2) for n in (layer, layer + 1))
            x = F.scaled_dot_product_attention(x.transpose(1, 2), k, v).transpose(1, 2) + x
        return x


def test_a_stacked_buffer():
    samples = [(rand(2, 1, 2, 16).half(), torch.tensor([n])) for n in (0, 383, 384, -200)]
    assert rewrites(check(Stacked(), samples))
    assert not seen.of_kind("SCATTER")


@pytest.mark.parametrize("positions", [[4], [300, -2, 9]])
def test_a_reduction(positions):
    def run(cache, at, new):
        cache[at] = new
        return (cache * 2).sum(0)

    assert rewrites(
        check(run, [(rand(LENGTH, 8), torch.tensor(positions), rand(len(positions), 8))])
    )
    assert not seen.of_kind("SCATTER")


def accumulate(cache, at, new):
    cache.index_add_(2, at, new)


def assign_a_width(cache, at, new):
    cache[..., at] = new[..., :1]


@pytest.mark.parametrize(
    ("model", "given"),
    [
        (step(), sample(*range(17))),
        (step(), sample(3, length=64)),
        (step(accumulate), sample(3)),
        (step(assign_a_width), sample(3)),
    ],
    ids=["many rows", "short", "accumulating", "another axis"],
)
def test_what_is_left_alone(model, given):
    assert not rewrites(check(model, [given]))


def test_attention_that_the_user_keeps_in_pytorch():
    ops = {"torch.ops.aten.scaled_dot_product_attention.default"}
    left = ["scaled_dot_product_attention"]
    assert not rewrites(check(step(), [sample(3)], pytorch=left, torch_executed_ops=ops))


@pytest.mark.gpu
@pytest.mark.parametrize("attend", [fused, ungrouped])
@pytest.mark.parametrize("batch", [1, 4])
def test_scratch_memory_holds_no_copy(batch, attend):
    keys, values, q, k, v, at = sample(5, batch=batch, length=40960)
    given = (*(t.repeat(1, 2, 1, 8) for t in (keys, values, q, k, v)), at)
    model = step(attend=attend)
    compiled = compile_model(model, given)
    torch.testing.assert_close(
        compiled(*on_device(given)), as_module(model)(*on_device(given)), rtol=0, atol=4e-3
    )
    import tensorrt as trt

    runtime = trt.Runtime(trt.Logger())
    engine = runtime.deserialize_cuda_engine(compiled._run_on_acc_0.serialized_engine)
    assert engine.device_memory_size_v2 < given[0].nbytes / 2


def test_it_keeps_to_the_stack_where_it_was_timed(monkeypatch):
    trt_patches.apply(skip="cache_reads")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(upstream, "is_rtx_on_hopper", lambda: False)
        trt_patches.apply()
        assert not is_applied("cache_reads")
    trt_patches.apply()
