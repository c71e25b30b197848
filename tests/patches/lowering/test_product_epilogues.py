import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import GPU, check, compile_model, is_applied

import trt_patches
from trt_patches import upstream

pytestmark = pytest.mark.skipif(not is_applied("product_epilogues"), reason="not needed here")
PRODUCTS = {
    "product": lambda x, weight: (x @ weight).relu(),
    "convolution": lambda x, weight: F.conv1d(x, weight[..., None]).relu(),
}


def operands():
    """Halves, so that the product is exact and a cast that rounds would show."""
    return tuple(torch.randint(-1, 2, shape).half() / 2 for shape in ((2, 64, 64), (64, 64)))


def casts_in_a_product(compiled):
    return any("Cast" in name for name in plans.epilogues(compiled))


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int32, torch.int64], ids=str)
@pytest.mark.sample(3)
def test_the_cast_has_a_kernel_of_its_own(kind, dtype):
    def model(x, weight):
        return PRODUCTS[kind](x, weight).to(dtype).mT

    if dtype == torch.int8 and not upstream.does("int8 as plain integers"):
        pytest.skip("this TensorRT leaves the cast to PyTorch")
    assert not casts_in_a_product(check(model, [operands()]))
    if not GPU:  # there the values tell
        trt_patches.apply(skip="product_epilogues")
        assert casts_in_a_product(compile_model(model, operands()))


def assigned(y):
    result = torch.zeros(2, 64, 96, dtype=torch.int32, device=y.device)
    result[..., :64] = y
    return result


def after_many_steps(y):
    for _ in range(7):
        y = (y + 1).relu()
    return y.int().mT


HIDDEN_CASTS = {
    "an assignment": assigned,
    "a copy": lambda y: torch.empty_like(y, dtype=torch.int64).copy_(y).mT,
    "a scan": lambda y: y.relu().cumsum(1, dtype=torch.int32),
    "behind idle views": lambda y: y.relu().expand(2, 64, 64).mT.mT.int().mT,
    "a long epilogue": after_many_steps,
}


@pytest.mark.parametrize("kind", HIDDEN_CASTS)
@pytest.mark.sample(3)
def test_other_ways_to_cast(kind):
    assert not casts_in_a_product(check(lambda x, w: HIDDEN_CASTS[kind](x @ w), [operands()]))


POWERS = {"a negative base": lambda y: y**3, "a constant base": lambda y: 2**y, "exp2": torch.exp2}


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("power", POWERS)
@pytest.mark.sample(3)
def test_a_power_has_a_kernel_of_its_own(kind, power):
    def model(x, weight):
        return POWERS[power](1 - PRODUCTS[kind](x, weight)).mT

    assert not any("Pow" in name for name in plans.epilogues(check(model, [operands()])))
    if not GPU:  # there the values tell
        trt_patches.apply(skip="product_epilogues")
        assert any("Pow" in name for name in plans.epilogues(compile_model(model, operands())))


def test_other_epilogues_stay():
    def model(x, weight):
        y = x @ weight
        return x.long(), x**3, y.float(), y > 0, y**2

    compiled = compile_model(model, operands())
    assert "product_epilogues" not in compiled.meta["trt_patches"]["changed_by"]
