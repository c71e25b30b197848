import pytest
import torch
import torch.nn.functional as F
from support.harness import GPU, assigned, check, compile_model, dim, on_device, rand
from support.plans import kernels, loads_of_reductions

import trt_patches

BATCH = [{0: dim("batch", 1, 8)}]


@pytest.fixture
def _short_chains(monkeypatch):
    monkeypatch.setattr("trt_patches.patches.lowering.long_chains._TOO_MANY", 100)


def repeated(step, count):
    def model(x):
        for _ in range(count):
            x = step(x)
        return x

    return model


def sinkhorn(x):
    x = x.abs() / (x.abs().sum(-1, True) + 1e-6)
    return x / (x.sum(-2, True) + 1e-6)


def flipped(x):
    return torch.maximum(x, x.flip(-1) - 1)


def thirds(x):
    a, b, c = x.unbind(-1)
    return torch.stack([a + b, b - c, c + a], -1) / 2


def added(x):
    return x.index_add(0, torch.zeros(2, dtype=torch.int64, device=x.device), x.new_ones(2, 4))


def columns(x):
    return torch.arange(1, 3, device=x.device)


# Each with its input's shape, and a depth that needs a barrier but still builds without one.
CHAINS = {
    "Sinkhorn": (sinkhorn, (4, 4), 2),
    "softmax": (lambda x: x.softmax(-1).mT * 2, (3, 3), 4),
    "deviations": (lambda x: (x / (x.std(-1, keepdim=True) + 1)).mT, (3, 3), 3),
    "small products": (lambda x: (x @ x).tanh() / 2, (2, 2), 5),
    "rolls": (lambda x: (x + x.roll(1, -1) + x.roll(1, -2)) / 3, (8, 8), 6),
    "a stencil": (lambda x: (x[:, 1:] + x[:, :-1]) / 2, (64,), 8),
    "flips": (flipped, (8,), 8),
    "unbind": (thirds, (3,), 4),
    "writes": (lambda x: assigned(x, (..., columns(x)), x[..., 2:] / 2), (4, 4), 8),
    "filled rows": (lambda x: assigned(sinkhorn(x), (..., 0), 1.0), (4, 4), 2),
    "index_add": (added, (4,), 8),
    "max pools": (lambda x: F.max_pool2d(x.neg(), 2, 1), (2, 16, 16), 2),
}


def is_changed(compiled):
    return "long_chains" in compiled.meta["trt_patches"]["changed_by"]


def resized(function, **options):
    return lambda x: function(function(x, (x.shape[-2] + 1, 5), **options), x.shape[-2:], **options)


def beside_a_convolution(x):
    return F.conv2d(repeated(lambda x: F.max_pool2d(-x, 2, 1), 2)(-x)[None], x[None, :, :1, :1])


GATHERED = {
    "unbatched": (repeated(lambda x: F.avg_pool2d(x, 3, 1, 1), 4), (2, 6, 6)),
    "a divisor": (repeated(lambda x: F.avg_pool2d(x, 3, 1, 1, False, True, 8), 4), (1, 2, 6, 6)),
    "adaptive": (repeated(resized(F.adaptive_avg_pool2d), 2), (1, 2, 6, 6)),
    "resizing": (repeated(lambda x: F.interpolate(x, None, 1.1, "bicubic"), 3), (1, 1, 11, 11)),
    "beside a convolution": (beside_a_convolution, (2, 6, 6)),
}


@pytest.mark.parametrize("kind", GATHERED)
@pytest.mark.sample(2)
@pytest.mark.usefixtures("_short_chains")
def test_windows_that_are_gathered(kind):
    model, shape = GATHERED[kind]
    assert is_changed(check(model, [(rand(*shape),)], atol=1e-4))


@pytest.mark.usefixtures("_short_chains")
def test_windows_of_tensorrts_layers_stay_as_they_are():
    def step(x):
        x = F.interpolate(F.adaptive_avg_pool2d(x, 3), scale_factor=2.0, mode="bicubic")
        return F.avg_pool2d(x, 3, 1, 1)

    assert not is_changed(compile_model(repeated(step, 4), (rand(1, 2, 6, 6),)))


def samples(*shape):
    return [(rand(batch, *shape),) for batch in (3, 1)]


@pytest.mark.parametrize("kind", CHAINS)
@pytest.mark.sample(4)
@pytest.mark.usefixtures("_short_chains")
def test_a_chain_is_broken_up(kind):
    step, shape, depth = CHAINS[kind]
    assert is_changed(check(repeated(step, depth), samples(*shape), BATCH))


@pytest.mark.parametrize("dynamic", [BATCH, None], ids=["dynamic", "static"])
def test_the_kernels_do_not_grow_with_the_chain(dynamic):
    """The short chain comes first, since the long one never builds if the barrier fails."""
    given = samples(4, 4)[: 2 if dynamic else 1]
    short = check(repeated(sinkhorn, 3), given, dynamic)
    assert is_changed(short)
    assert GPU or len(kernels(short)) > 1
    long = check(repeated(sinkhorn, 20), given, dynamic)
    assert GPU or 10 < len(kernels(long)) < 40


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool]
)
@pytest.mark.sample(3)
@pytest.mark.usefixtures("_short_chains")
def test_every_bit_is_kept(dtype):
    model = repeated(lambda x: torch.cat([x[:, 1:], x[:, :1]], 1), 9)
    x = rand(3, 5, dtype=dtype)
    if dtype.is_floating_point:
        x[0, :3] = torch.tensor([torch.nan, -0.0, -torch.inf])
    compiled = check(model, [(x,)], BATCH)
    assert is_changed(compiled)
    got = compiled(*on_device([x])).cpu()
    assert got.signbit()[~got.isnan()].equal(model(x).signbit()[~got.isnan()])


@pytest.mark.parametrize("rank", [6, 7, 8])
@pytest.mark.sample(1)
@pytest.mark.usefixtures("_short_chains")
def test_many_axes(rank):
    assert is_changed(check(repeated(flipped, 8), samples(*[2] * (rank - 1)), BATCH))


@pytest.mark.parametrize("dynamic", [BATCH, None], ids=["dynamic", "static"])
@pytest.mark.usefixtures("_short_chains")
def test_with_the_upstream_scatter(dynamic):
    trt_patches.apply(skip="index_put")
    compiled = check(repeated(flipped, 8), samples(4, 8)[: 2 if dynamic else 1], dynamic)
    assert is_changed(compiled) == (not dynamic)


@pytest.mark.usefixtures("_short_chains")
def test_double_reads_are_still_guarded():
    def model(x):
        return repeated(lambda x: (x + x[:, :1]) / 2, 8)(x).sum(1)

    compiled = check(model, [(rand(20, 66),)], atol=2e-3)
    assert {"long_chains", "double_reads"} <= {*compiled.meta["trt_patches"]["changed_by"]}
    assert GPU or loads_of_reductions(compiled) >= 2


def rotary(x):
    angles = torch.cat([x[..., :4].sin()] * 2, -1)
    for _ in range(2):
        x = x * angles + torch.cat([-x[..., 4:], x[..., :4]], -1)
    return x


def many_sums(x):
    y = flipped(x.sin())
    return sum(y[:, n : n + 8].sum(1) for n in range(60))


HARMLESS = {
    "one index": (repeated(lambda x: x + x.sin().view(-1).view(x.shape), 20), (8,)),
    "long sums": (repeated(sinkhorn, 4), (8, 8)),
    "linear layers": (repeated(lambda x: x + x @ x[0], 6), (4, 4)),
    "a rotary embedding": (rotary, (4, 8)),
    "many reads of one value": (lambda x: sum(x.sin().unbind(1)), (104,)),
    "many kernels": (many_sums, (70,)),
}


@pytest.mark.parametrize("kind", HARMLESS)
@pytest.mark.sample(3)
@pytest.mark.usefixtures("_short_chains")
def test_other_graphs_stay_as_they_are(kind):
    model, shape = HARMLESS[kind]
    assert not is_changed(compile_model(model, (rand(3, *shape),)))


def recurrence(x):
    gate, out, state = x.sigmoid(), torch.zeros_like(x), 0
    for step in range(x.shape[1]):
        out[:, step] = state = gate[:, step] * (state + x[:, step])
    return out


def substitution(x):
    x = x.tril(-1)
    for n in range(1, x.shape[1]):
        x[:, n, :n] = x[:, n, :n] + (x[:, n, :n, None] * x[:, :n, :n]).sum(1)
    return x


@pytest.mark.parametrize("model", [recurrence, substitution, repeated(flipped, 9)])
def test_chains_that_build_quickly_stay_as_they_are(model):
    assert not is_changed(compile_model(model, (rand(2, 12, 12),)))
