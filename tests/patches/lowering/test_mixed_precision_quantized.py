"""No cast may stand between a dequantize layer and its product."""

import pytest
import torch
from support.harness import compile_model, rand, seen
from torch import nn
from torch_tensorrt.dynamo.conversion import impl

from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import override_converter

HALF = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}


@torch.library.custom_op("trt_patches_tests::quantize_op", mutates_args=())
def quantize(x: torch.Tensor, amax: torch.Tensor) -> torch.Tensor:
    """As ModelOpt's operator of this name, for INT8."""
    return ((x * 127 / amax).round().clamp(-128, 127) * amax / 127).to(x.dtype)


quantize.register_fake(lambda x, amax: torch.empty_like(x))


@pytest.fixture(autouse=True)
def _stock_converter():
    def convert(ctx, target, args, kwargs, name):
        assert args[1].dtype == torch.float32
        return impl.quantize.quantize(ctx, target, None, name, *args, 8, 0)

    with Edits() as edits:
        target = torch.ops.trt_patches_tests.quantize_op.default
        override_converter(edits, target, convert, lambda *_: True, lambda node: False)
        yield


class Product(nn.Module):
    def __init__(self, also):
        super().__init__()
        self.register_buffer("amax", torch.tensor(4.0))
        self.also = also

    def forward(self, a, b, c):
        a, b = quantize(a, self.amax), quantize(b, self.amax)
        return (a @ b.T).relu() @ c, self.also(a)


def layers(also):
    compile_model(Product(also), [rand(32, 32) for _ in range(3)], **HALF)
    products = [layer.output for layer in seen.of_kind("MATRIX_MULTIPLY")]
    return products, {layer.output for layer in seen.of_kind("DEQUANTIZE")}


def test_the_cast_comes_before_the_quantizer():
    assert layers(lambda a: None) == ([torch.float16] * 2, {torch.float16})


def test_a_product_stays_float32_if_its_dequantizer_must():
    assert layers(lambda a: a.exp()) == ([torch.float32, torch.float16], {torch.float32})
