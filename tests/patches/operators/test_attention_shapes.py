import pytest
import torch
import torch.nn.functional as F
from support.harness import RELEASE, check, compile_model, dim, on_device, rand

from trt_patches import upstream


def attend(*parts):
    return F.scaled_dot_product_attention(*parts) * 2


@pytest.mark.parametrize("lead", [(), (3,)], ids=["matrices", "no heads"])
def test_fewer_than_four_axes(lead):
    check(attend, [[rand(*lead, 8, 32).half() for _ in range(3)]], atol=0.02)


@pytest.mark.parametrize("lead", [(), (4,)], ids=["one query", "a query for each head"])
def test_a_query_that_is_broadcast_keeps_the_digits_of_its_scores(lead):
    shapes = (*lead, 16, 16), (2, 4, 16, 16), (2, 4, 16, 16)
    check(attend, [[(rand(*shape) * 6).bfloat16() for shape in shapes]])


@pytest.mark.parametrize("fault", ["wider values", "dynamic width"])
def test_what_the_layer_cannot_take_is_still_right(fault):
    inputs = on_device(
        [rand(1, 2, 8, width).half() for width in (32, 32, 48 if fault == "wider values" else 32)]
    )
    sizes = [{3: 8 * dim("n", 2, 8)}] * 3 if fault == "dynamic width" else None
    compiled = compile_model(attend, inputs, sizes)
    torch.testing.assert_close(compiled(*inputs), attend(*inputs), rtol=0, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("use_fp32_acc", [None, False])
@pytest.mark.sample(3)
def test_two_attentions_with_one_query_share_an_engine(dtype, use_fp32_acc):
    def model(q, k, v):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v) - attend(q, k[:, :, :4], v[:, :, :4] * 2)

    sample = [rand(2, 2, 8, 16).to(dtype) for _ in range(3)]
    check(model, [sample], atol=0.05, use_fp32_acc=use_fp32_acc)


@pytest.mark.skipif(not upstream.tensorrt_at_least("11.2"), reason="the layer is right before")
def test_a_constant_key_of_halves():
    class Memory(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.keys = torch.nn.Parameter(rand(1, 2, 16, 32).half())

        def forward(self, x):
            return F.scaled_dot_product_attention(x * 2, self.keys, x)

    left = ["scaled_dot_product_attention"] if RELEASE == "2.15" else []  # stock declines it there
    check(Memory(), [(rand(1, 2, 16, 32).half(),)], pytorch=left, atol=0.01, use_fp32_acc=False)


@pytest.mark.usefixtures("gpu_attention")
@pytest.mark.parametrize(("width", "dtype"), [(12, torch.float16), (33, torch.bfloat16)])
def test_masked_heads_that_are_no_multiple_of_8_wide(width, dtype):
    def model(x, mask):
        return torch.ops.aten.scaled_dot_product_attention(x / 2, x.flip(2), x.relu(), mask)

    mask = (torch.arange(64) < torch.tensor([[64], [9], [30]]))[:, None, None]
    check(model, [(rand(3, 4, 64, width, dtype=dtype), mask)], use_fp32_acc=False, atol=0.05)


@pytest.mark.skipif(RELEASE < "2.14", reason="stock takes no groups there")
@pytest.mark.parametrize(("heads", "width"), [(4, 16), (1, 32)], ids=["narrow values", "one head"])
def test_latent_and_multi_query_attention_stay_in_the_engine(heads, width):
    shapes = (2, 4, 8, 32), (2, heads, 8, 32), (2, heads, 8, width)
    check(attend, [[rand(*shape).half() for shape in shapes]])


def test_dropout_is_not_left_out():
    def model(q):
        return torch.nn.functional.scaled_dot_product_attention(q, q * 2, q * 3, dropout_p=0.5)

    [q] = on_device([rand(2, 4, 8, 16)])
    compiled = compile_model(model, [q])
    assert not torch.equal(compiled(q), compiled(q))


@pytest.mark.parametrize("lead", [(), (2,)], ids=["three axes", "four axes"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.sample(2)
def test_a_dynamic_number_of_heads(lead, masked):
    def model(x):
        bias = x[..., :8] if masked else None
        return torch.nn.functional.scaled_dot_product_attention(x, x * 0.5, x + 1, bias)

    samples = [(rand(*lead, heads, 8, 16).half(),) for heads in (6, 3)]
    check(model, samples, [{len(lead): dim("heads", 2, 12)}])


@pytest.mark.parametrize("mask", [None, (8, 8), (3, 1, 8, 8)], ids=str)
@pytest.mark.sample(2)
def test_attention_within_windows(mask):
    def model(x):
        bias = mask and x[0, :, :1, :, :8][(0, 0) if len(mask) == 2 else ()]
        return torch.nn.functional.scaled_dot_product_attention(x, x * 0.5, x + 1, bias)

    samples = [(rand(batch, 3, 2, 8, 16).half(),) for batch in (4, 2)]
    check(model, samples, [{0: dim("batch", 2, 6)}])


@pytest.mark.usefixtures("gpu_attention")
def test_constant_keys_and_values():
    [memory] = on_device([rand(1, 2, 6, 8)])

    def model(x):
        fixed = memory.to(x.dtype)
        return torch.ops.aten.scaled_dot_product_attention(x * 2, fixed, fixed.flip(2))

    check(model, [(rand(1, 2, 5, 8),)], pytorch=None, atol=1e-5)
