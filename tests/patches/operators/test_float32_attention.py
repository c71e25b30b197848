import pytest
import torch
import torch.nn.functional as F
from support.harness import as_module, check, compile_model, is_applied, loose, on_device, rand

import trt_patches

pytestmark = [
    pytest.mark.skipif(not is_applied("float32_attention"), reason="not needed here"),
    pytest.mark.usefixtures("hopper", "gpu_attention"),
]
NEAR = 1e-3  # the scores reach a thousand


def sample(length=16, heads=4):
    q, k, v = (rand(2, n, length, 8) for n in (4, heads, heads))
    return q * 10, k * 10, v / 2


def attention(**options):
    return lambda q, k, v, *mask: F.scaled_dot_product_attention(q, k, v, *mask, **options)


def test_large_scores():
    given = sample(length=256)  # so that some large scores are close to each other
    check(attention(), [given], atol=NEAR)
    trt_patches.apply(skip="float32_attention")
    stock, eager = compile_model(attention(), given), as_module(attention())
    assert (stock(*on_device(given)) - eager(*on_device(given))).abs().max() > 2 * NEAR


def test_a_scale_and_a_causal_mask_at_dynamic_lengths():
    sizes = [{2: loose()}] * 3
    check(attention(scale=0.3, is_causal=True), [sample(), sample(5)], sizes, atol=NEAR)


def test_groups_and_a_mask():
    check(attention(enable_gqa=True), [(*sample(heads=2), rand(2, 1, 16, 16))], atol=NEAR)


def test_a_key_of_minus_infinity_hides_its_position():
    q, k, v = sample()
    q[..., 0], k[:, :, 3, 0] = 1.001, -torch.inf
    given = on_device((q, k, v))
    exact = attention()(*(x.double() for x in given))  # PyTorch's float32 kernel for GPUs has NaN
    assert (compile_model(attention(), given)(*given) - exact).abs().max() < NEAR


def test_the_kernel_that_torch_compile_picks():
    given = (*sample(), rand(2, 1, 16, 16))
    check(attention(), [given], atol=NEAR, frontend="torch.compile")


def test_nothing_changes_unless_it_is_asked_for():
    compiled = compile_model(attention(), sample(), disable_tf32=False)
    assert "float32_attention" not in compiled.meta["trt_patches"]["changed_by"]
