import pytest
import torch.nn.functional as F
from support.harness import GPU, check, compile_model, loose, rand
from support.plans import reads_only_the_first_item
from torch import nn

import trt_patches


def written_out(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


class Block(nn.Module):
    def __init__(self, tail, attend=F.scaled_dot_product_attention, bias=True):
        super().__init__()
        self.project = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.norm, self.widen = nn.LayerNorm(32), nn.Linear(32, 128, bias)
        self.mix = nn.Conv2d(128, 128, 3, padding=1, groups=128)
        self.tail, self.attend = tail, attend
        self.half()

    def forward(self, x):
        x = self.norm(x)
        heads = (layer(x).unflatten(2, (2, 16)).transpose(1, 2) for layer in self.project[:3])
        x = x + self.project[3](self.attend(*heads).transpose(1, 2).flatten(2))
        return self.tail(self, self.widen(self.norm(x)))


def mixed(m, y):
    return m.mix(y.mT.unflatten(2, (12, 16)))


WRONG_ON_STOCK = {
    "SegFormer's feed-forward layer": lambda: Block(mixed),
    "without a bias": lambda: Block(mixed, bias=False),
    "attention that is written out": lambda: Block(mixed, written_out),
    "behind a cast": lambda: Block(lambda m, y: y.float().mT),
}
BATCHES = [(rand(n, 192, 32).half(),) for n in (3, 2)]


@pytest.mark.parametrize("kind", WRONG_ON_STOCK)
@pytest.mark.parametrize("dynamic", [None, [{0: loose()}]], ids=["static", "dynamic"])
@pytest.mark.sample(2)
def test_each_item_gets_its_own_values(kind, dynamic):
    model = WRONG_ON_STOCK[kind]()
    assert not reads_only_the_first_item(check(model, BATCHES[: 1 + bool(dynamic)], dynamic))
    if dynamic and not GPU:  # On a GPU the values tell, and TensorRT-RTX 1.4 needs dynamic sizes.
        trt_patches.apply(skip="transposed_results")
        assert reads_only_the_first_item(compile_model(model, BATCHES[0], dynamic))


@pytest.mark.parametrize(
    "tail",
    [lambda m, y: y.transpose(0, 1), lambda m, y: y.unflatten(2, (4, 32)).permute(0, 2, 3, 1)],
    ids=["sequence first", "the keys of the next attention"],
)
def test_other_permutations_stay_as_they_are(tail):
    compiled = compile_model(Block(tail), BATCHES[0])
    assert "transposed_results" not in compiled.meta["trt_patches"]["changed_by"]


def test_a_result_that_is_cast_to_booleans():
    sample = rand(2, 6, 4), rand(4, 4)
    check(lambda x, weight: (x.softmax(-1) @ weight).bool().mT, [sample])


BESIDE_A_CONVOLUTION = {
    "before it": lambda x, y, w, kernel: F.conv1d(F.linear(x, w).mT, kernel).abs(),
    "apart from it": lambda x, y, w, kernel: (F.linear(x, w).mT, F.conv1d(y, kernel) * 2),
}


def whole(*shape):
    """Products of small whole numbers are exact, in whatever steps a GPU computes them."""
    return rand(*shape).round()


class Sequences(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight, self.kernel = nn.Parameter(whole(8, 8)), nn.Parameter(whole(2, 8, 1))

    def forward(self, x, y):
        return self.function(x, y, self.weight, self.kernel)


def check_sequences(function):
    samples = [(whole(n, 8, 8), whole(n, 8, 8)) for n in (3, 2)]
    return check(Sequences(function), samples, [{0: loose()}] * 2, atol=0)


@pytest.mark.parametrize("kind", BESIDE_A_CONVOLUTION)
def test_it_builds_beside_a_dynamic_convolution(kind):
    check_sequences(BESIDE_A_CONVOLUTION[kind])


def test_a_layer_after_the_convolution_stays_as_it_is():
    compiled = check_sequences(lambda x, y, w, kernel: F.linear(F.conv1d(x, kernel).abs(), w).mT)
    assert "transposed_results" not in compiled.meta["trt_patches"]["changed_by"]
