import pytest
import torch
import torch.nn.functional as F
from support.harness import GPU, check, compile_model, dim, rand
from support.plans import loads_of_reductions, reuses_a_register

import trt_patches

WIDE, NARROW = (20, 66), (67, 3)


def rotated(x):
    return x * 0.5 + torch.cat([-x[:, 33:], x[:, :33]], 1)


# Each with its input's shape, and the fewest loads that can be right, constants included.
WRONG_ON_STOCK = {
    "the first column": (lambda x: (x * x[:, :1]).sum(1), WIDE, 2),
    "the first row": (lambda x: (x * x[:1]).sum(1), WIDE, 2),
    "one offset": (lambda x: (x[:, 1:] * x[:, 1:2]).sum(1), WIDE, 2),
    "a split": (lambda x: (x * x.split([1, 65], 1)[0]).amax(1), WIDE, 2),
    "two strides": (lambda x: (x[:, :33] * x[:, ::2]).sum(1), WIDE, 2),
    "a shift": (lambda x: (x * torch.cat([x[:, :1], x[:, :-1]], 1)).sum(1), WIDE, 3),
    "a rotation": (lambda x: rotated(x).abs().mean(1), WIDE, 4),
    "a column and its row": (lambda x: (x * x.T).abs().sum(1), (67, 1), 2),
    "behind a flip": (lambda x: (x * x[:1]).flip(1).mean(), WIDE, 2),
    "a flip and the last column": (lambda x: (x.flip(1) * x[:, -1:]).sum(1), WIDE, 2),
    "behind a leaky ReLU": (lambda x: F.leaky_relu(x * x[:1]).sum(1), WIDE, 2),
    "behind a copy": (lambda x: torch.empty_like(x).copy_(x * x[:1]).sum(1), WIDE, 2),
    "behind a GLU": (lambda x: F.glu(x * x[:1], 0).sum(1), WIDE, 3),
    "behind a tile": (lambda x: (x * x[:1]).tile(1, 1).mean(), WIDE, 2),
    "behind a group norm": (lambda x: F.group_norm(x * x[:1], 66).mean(), WIDE, 2),
    "a short mean": (lambda x: (x - x.mean(1, True)).abs().sum(), NARROW, 4),
    "a short softmax": (lambda x: x.softmax(1).sqrt().sum(), NARROW, 4),
    "a short log_softmax": (lambda x: x.log_softmax(1).sum(), NARROW, 4),
    "a short norm": (lambda x: F.layer_norm(x, (3,)).abs().sum(), NARROW, 6),
    "a sum of one short norm": (lambda x: F.layer_norm(x, (4,)).sum(0), (1, 4), 7),
}


@pytest.mark.parametrize("kind", WRONG_ON_STOCK)
@pytest.mark.sample(8)
def test_each_read_is_made(kind):
    model, shape, loads = WRONG_ON_STOCK[kind]
    compiled = check(model, [(rand(*shape),)], atol=2e-3)
    if not GPU:  # there the values tell
        trt_patches.apply(skip="double_reads")
        stock = compile_model(model, (rand(*shape),))
        assert loads_of_reductions(stock) < loads <= loads_of_reductions(compiled)


def _normalized(x):
    wide = x.float()
    return (wide / wide.square().mean(1, True).sqrt()).to(x.dtype).softmax(1)


@pytest.mark.parametrize(
    ("model", "loads"), [(lambda x: (x * x[:, :1]).sum(1), 2), (_normalized, 9)]
)
def test_a_short_axis_in_bfloat16_is_not_unrolled(model, loads):
    sample = (rand(128, 4).bfloat16(),)
    compiled = check(model, [sample])
    assert is_changed(compiled)
    if not GPU:  # there the values tell
        trt_patches.apply(skip="double_reads")
        stock = compile_model(model, sample)
        assert loads_of_reductions(stock) < loads <= loads_of_reductions(compiled)


def test_dynamic_sizes_stay_dynamic_in_bfloat16():
    samples = [(rand(n, 4).bfloat16(),) for n in (6, 9)]
    check(lambda x: (x * 2) @ x.T, samples, [{0: dim()}])


def is_changed(compiled):
    return "double_reads" in compiled.meta["trt_patches"]["changed_by"]


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm, lambda x, _: x.softmax(1)])
def test_norms_reduce_too(norm):
    assert is_changed(check(lambda x: norm(rotated(x), (66,)), [(rand(*WIDE).half(),)]))


RIGHT_ON_STOCK = {
    "a residual": lambda x: F.layer_norm(x + x.sin(), (66,)),
    "a long mean": lambda x: (x - x.mean(1, True)).abs().sum(1),
    "other offsets": lambda x: (x[:, :33] * x[:, 33:]).sum(1),
    "an outer product": lambda x: (x[:, None] * x[None]).sum(2),
    "no reduction": rotated,
    "a matrix product": lambda x: rotated(x) @ x.T,
    "merged axes": lambda x: rotated(x).view(10, 132).sum(1),
}


@pytest.mark.parametrize("kind", RIGHT_ON_STOCK)
@pytest.mark.sample(4)
def test_other_kernels_stay_as_they_are(kind):
    assert not is_changed(compile_model(RIGHT_ON_STOCK[kind], (rand(*WIDE),)))


def test_dynamic_sizes_need_no_gather():
    model, shape, loads = WRONG_ON_STOCK["the first column"]
    compiled = check(model, [(rand(*shape),)], [{0: dim()}], atol=2e-3)
    assert not is_changed(compiled)
    assert GPU or loads_of_reductions(compiled) >= loads


class Residual(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(2))

    def forward(self, x):
        y = x.relu() * 2
        for layer in self.layers:
            y = y + layer(y)
        return y


@pytest.mark.parametrize("width", [8, 33])
def test_a_residual_of_one_row(width):
    model, sample = Residual(width), (rand(1, width),)
    assert not reuses_a_register(check(model, [sample], atol=5e-3))
    if not GPU:  # there the values tell
        trt_patches.apply(skip="double_reads")
        assert reuses_a_register(compile_model(model, sample))


@pytest.mark.parametrize("shape", [(2, 8), (1, 256)], ids=["two rows", "a long row"])
def test_other_residuals_need_no_gather(shape):
    assert not is_changed(compile_model(Residual(shape[1]), (rand(*shape),)))
