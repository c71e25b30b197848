import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import GPU, check, compile_model, dim, is_applied, loose, on_device, rand
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import repeat_kv

import trt_patches

pytestmark = pytest.mark.skipif(not is_applied("grouped_attention"), reason="not needed here")


def operands(batch=2, tokens=3, length=9, dtype=torch.float16):
    sizes = ((8, tokens), (2, length), (2, length))
    return tuple(rand(batch, heads, rows, 16, dtype=dtype) for heads, rows in sizes)


def repeated(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, repeat_kv(k, 4), repeat_kv(v, 4), mask, **options)


def folds(compiled):
    return "grouped_attention" in compiled.meta["trt_patches"]["changed_by"]


def visible(*shape):
    return rand(*shape, dtype=torch.bool).index_fill(-1, torch.tensor(0), True)


@pytest.mark.parametrize("shape", [(3, 9), (2, 1, 1, 9), (2, 1, 3, 9), (1, 8, 3, 9), (8, 1, 9)])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.sample(4)
def test_masks_of_any_shape(shape, additive):
    mask = rand(*shape, dtype=torch.float16) if additive else visible(*shape)
    assert folds(check(repeated, [(*operands(), mask)]))


@pytest.mark.parametrize(
    "model",
    [
        lambda q, k, v: repeated(q, k, v, scale=0.1),
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True),
        lambda q, k, v: (repeated(q, k, v), repeat_kv(k, 4)),
    ],
    ids=["scale", "enable_gqa", "read again"],
)
def test_without_a_mask(model):
    assert folds(check(model, [operands(tokens=1)]))


def test_dynamic_sizes():
    batch, tokens, length = dim("batch", 1, 8), dim("tokens", 1, 16), loose()
    sizes = [{0: batch, 2: tokens}, *[{0: batch, 2: length}] * 2, {0: tokens, 1: length}]
    samples = [(*operands(*n), visible(*n[1:])) for n in ((2, 3, 9), (1, 1, 64), (8, 16, 2))]
    assert folds(check(repeated, samples, sizes))


@pytest.mark.parametrize("mask", [None, torch.bool, torch.float16])
def test_one_token_is_still_added_up_in_float32(mask):
    def sample(batch, length):
        k, v = (rand(batch, 2, length, 64).half() for _ in range(2))
        q, seen = repeat_kv(k[:, :, :1], 4).clone(), visible(batch, 1, 1, length)
        seen[1:2] = False
        masks = {torch.bool: seen, torch.float16: torch.where(seen, 0.5, -torch.inf).half()}
        return (q, k, v, masks[mask]) if mask else (q, k, v)

    def model(q, k, v, *mask):  # for a row that sees nothing, PyTorch's kernels differ
        with sdpa_kernel(SDPBackend.MATH):
            return repeated(q, k, v, *mask)

    batch, length = dim("batch", 1, 8), loose(2, 1024)
    sizes = [{0: batch}, *[{0: batch, 2: length}] * 2, *[{0: batch, 3: length}] * bool(mask)]
    compiled = check(model, [sample(8, 256), sample(1, 999), sample(3, 2)], sizes)
    assert GPU or plans.attention_sums(compiled) == {"fp32"}


@pytest.mark.parametrize(
    ("model", "tokens"),
    [
        (repeated, 17),
        (lambda *qkv: repeated(*qkv, is_causal=True), 9),
        (  # the heads take turns, rather than lie together
            lambda q, k, v: F.scaled_dot_product_attention(
                q, *(t[:, None].expand(-1, 4, -1, -1, -1).flatten(1, 2) for t in (k, v))
            ),
            1,
        ),
        (
            lambda q, k, v: F.scaled_dot_product_attention(
                q, repeat_kv(k, 4), v.repeat(1, 4, 1, 1)
            ),
            1,
        ),
    ],
    ids=["long", "causal", "tiled", "only the keys"],
)
def test_what_is_left_alone(model, tokens):
    assert not folds(check(model, [operands(tokens=tokens)]))


@pytest.mark.filterwarnings("ignore:.*is an old option")
def test_in_mixed_precision():
    sample = on_device((*operands(dtype=torch.float32), visible(3, 9)))
    compiled = compile_model(repeated, sample, enabled_precisions={torch.float16})
    assert folds(compiled)
    trt_patches.verify(repeated, compiled, [sample]).raise_if_failed()
