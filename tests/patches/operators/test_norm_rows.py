import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.blocks import Block
from support.harness import GPU, check, dim, is_applied, rand
from torch import nn

pytestmark = pytest.mark.skipif(not is_applied("norm_rows"), reason="not on this stack")
CHANNELS = 32


def has_acted(compiled):
    return "norm_rows" in compiled.meta["trt_patches"]["changed_by"]


def between_convolutions(dtype, **options):
    def block(x, first, norm, last):
        return last(norm(first(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2))

    norm = nn.LayerNorm(CHANNELS, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return Block(block, nn.Conv2d(8, CHANNELS, 1), norm, nn.Conv2d(CHANNELS, 8, 2, 2)).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float16, {}),
        (torch.bfloat16, {"bias": False}),
        (torch.float16, {"elementwise_affine": False, "eps": 0.1}),
    ],
    ids=["plain", "no bias", "no weights"],
)
def test_the_kernel_goes_through_no_tiles(dtype, options):
    samples = [(rand(n, 8, side, 28, dtype=dtype),) for n, side in ((4, 28), (1, 6))]
    sizes = ({0: dim("batch", 1, 8), 2: 2 * dim("half", 2, 16)},)
    compiled = check(between_convolutions(dtype, **options), samples, sizes)
    assert has_acted(compiled)
    assert GPU or not [name for name in plans.tiled_kernels(compiled) if "Sqrt" in name]


def test_weights_may_be_inputs():
    def norm(x, weight, bias):
        return F.layer_norm(x, [CHANNELS], weight, bias).permute(0, 3, 1, 2)

    shapes = (2, 3, 5, CHANNELS), (CHANNELS,), (CHANNELS,)
    assert has_acted(check(norm, [[rand(*shape, dtype=torch.float16) for shape in shapes]]))


def with_its_mean(x):
    y, mean, _ = torch.native_layer_norm(x, [CHANNELS], None, None, 1e-5)
    return y.permute(0, 3, 1, 2), mean.half()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, x.shape[2:]).permute(0, 3, 1, 2),
        lambda x: F.layer_norm(x, [CHANNELS]).permute(0, 2, 1, 3),
        with_its_mean,
    ],
    ids=["two axes", "another order", "with its mean"],
)
def test_other_norms_stay_as_they_are(function):
    assert not has_acted(check(function, [(rand(2, 3, 5, CHANNELS, dtype=torch.float16),)]))
