import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, GPU, check, compile_model, dim, loose, rand

import trt_patches
from trt_patches import upstream

# The items, heads, queries and width.
UNFUSED = {
    "narrow heads": (2, 4, 16, 8),
    "wide heads": (2, 2, 16, 512),
    "one head and one item": (1, 1, 16, 64),
    "one query": (1, 1, 1, 64),
}


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def operands(shape, dtype, size):
    items, heads, _, width = shape
    k, v = rand(2, items, heads, 24, width)
    return tuple(x.to(DEVICE, dtype) for x in (rand(*shape) + size, k + size, v))


def error(compiled, sample):
    """In roundings of the type, against float64."""
    exact = attend(*(x.double() for x in sample))
    return (compiled(*sample) - exact).norm() / exact.norm() / torch.finfo(sample[0].dtype).eps


@pytest.mark.parametrize("kind", UNFUSED)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.sample(3)
def test_large_scores_keep_their_digits(kind, dtype):
    if UNFUSED[kind][:2] == (1, 1) and not upstream.does("no fusion of one small head"):
        pytest.skip("this TensorRT fuses it")
    sample = operands(UNFUSED[kind], dtype, 3)
    assert error(compile_model(attend, sample, disable_tf32=False), sample) < 1
    # The evaluator does not round the scores of an attention layer, only those of products.
    if GPU or (dtype == torch.float16 and kind != "one query"):
        trt_patches.apply(skip=["half_scores", "self_check"])
        assert error(compile_model(attend, sample, disable_tf32=False), sample) > 2


def test_scores_beyond_float16():
    sample = operands((1, 1, 16, 512), torch.float16, 60)
    assert compile_model(attend, sample, disable_tf32=False)(*sample).isfinite().all()


@pytest.mark.parametrize("is_causal", [False, True], ids=["masked", "causal"])
def test_masks_and_dynamic_lengths(is_causal):
    def model(x):
        mask = None if is_causal else x[..., 0].unsqueeze(2) > -1
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=is_causal)

    check(model, [(rand(1, 1, n, 8).half(),) for n in (9, 5)], [{2: loose()}])


def is_changed(compiled):
    return "half_scores" in compiled.meta["trt_patches"]["changed_by"]


def test_one_query_over_a_cache_that_can_be_long():
    sample, keys = operands((1, 8, 1, 64), torch.bfloat16, 3), {2: dim("keys", 2, 32768)}
    compiled = compile_model(attend, sample, [None, keys, keys], disable_tf32=False)
    assert is_changed(compiled)
    assert error(compiled, sample) < 1


def test_a_cache_with_no_bound_counts_as_long_as_its_profile():
    sample, keys = operands((1, 8, 1, 64), torch.bfloat16, 0), {2: torch.export.Dim("keys", min=2)}
    compiled = compile_model(attend, sample, [None, keys, keys])
    assert is_changed(compiled) == (upstream.guessed_maximum(2) > 24000)


def test_causal_attention_with_fewer_queries_than_keys():
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    if not upstream.at_least("2.12"):
        pytest.skip("2.11 leaves it to PyTorch")
    assert is_changed(check(model, [operands((2, 2, 16, 512), torch.bfloat16, 0)]))


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 2, 16, 64), {}), ((1, 1, 4096, 64), {}), ((1, 1, 16, 8), {"use_fp32_acc": False})],
    ids=["two heads", "one long head", "the user's choice"],
)
def test_other_attention_stays(shape, options):
    sample = tuple(rand(3, *shape).bfloat16())
    assert not is_changed(compile_model(attend, sample, **options))
