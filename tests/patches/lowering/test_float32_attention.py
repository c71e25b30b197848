import pytest
import torch
import torch.nn.functional as F
from support import evaluator
from support.harness import GPU, as_module, check, compile_model, is_applied, loose, on_device, rand
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import trt_patches
from trt_patches import upstream
from trt_patches.fx.families import multiplies_matrices

pytestmark = [
    pytest.mark.skipif(not is_applied("float32_attention"), reason="not needed here"),
    pytest.mark.usefixtures("_hopper", "gpu_attention"),
]
NEAR = 5e-3  # the weights and the values are still multiplied in TF32


@pytest.fixture
def _hopper(monkeypatch):
    if not GPU:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
        forward = evaluator.Evaluator.forward
        monkeypatch.setattr(evaluator.Evaluator, "forward", lambda *a: in_tf32(forward, *a))
    if not upstream.always_takes_tf32():
        pytest.skip("this GPU is not known to have the fault")


class RoundFactors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if multiplies_matrices(func):
            args = tree_map_only(
                torch.Tensor, lambda x: (x.view(torch.int32) + 4096 & -8192).view(x.dtype), args
            )
        return func(*args, **(kwargs or {}))


def in_tf32(function, *args):
    with RoundFactors():
        return function(*args)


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
