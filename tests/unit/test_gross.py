"""The self-check's judgement, of engines that round otherwise than PyTorch and of faulty ones."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from trt_patches.reference import gross
from trt_patches.reference.peers import Peers
from trt_patches.reference.replay import Replay

pytestmark = pytest.mark.once


def differences(model, inputs, engine):
    graph = make_fx(model, tracing_mode="fake")(*inputs)
    wanted, peers = Replay(graph).results(inputs), Peers(graph, inputs, [], torch.device("cpu"))
    results = [got.to(want.dtype) for got, want in zip(engine(*inputs), wanted, strict=True)]
    pairs = enumerate(zip(wanted, results, strict=True))
    return [gross.difference(*pair, peers, place, gross.epsilon_of(graph)) for place, pair in pairs]


def unrounded(model):
    """As an engine that keeps its intermediate values in float32."""
    return lambda *inputs: model(*(x.float() if x.is_floating_point() else x for x in inputs))


def routes(x, gate, experts):
    shares, chosen = (x @ gate.T).float().softmax(-1).topk(2)
    return chosen, (experts[chosen] * shares[..., None]).sum(1)


def steps(x, gate, experts):
    y = x @ gate.T
    return y > 0.3, torch.where(y > 0.3, y, -5), y.floor(), y.argmax(1), y.to(torch.int32)


def cancels(x, gate, experts):
    y = F.gelu(x @ gate.T) * 3
    return (y - y.mean(0)).sum(), F.layer_norm(y, [4]).sum(1)[:1]


def overflows(x, gate, experts):
    y = (x @ gate.T * 40).square()
    return y * 9 - y * 8, y.masked_fill(x[:, :4] > 1, -torch.inf)


def sample(seed, dtype, rows=100, scale=0.5):
    torch.manual_seed(seed)
    parts = torch.randn(rows, 128), torch.randn(4, 128) * scale, torch.randn(4, 16)
    return [part.to(dtype) for part in parts]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model", [routes, steps, cancels, overflows])
def test_other_roundings_are_no_alarm(model, dtype):
    for seed in range(24):
        inputs = sample(seed, dtype, rows=(3, 100, 1000)[seed % 3], scale=(0.02, 0.5)[seed % 2])
        assert not any(differences(model, inputs, unrounded(model))), seed


def test_ties_that_go_the_other_way_are_no_alarm():
    def engine(x, gate, experts):
        shares, chosen = (x @ gate.T).float().softmax(-1).flip(-1).topk(2)
        return 3 - chosen, (experts[3 - chosen] * shares[..., None]).sum(1)

    for seed in range(120):
        assert not any(differences(routes, sample(seed, torch.bfloat16, scale=0.15), engine)), seed


FAULTS = {
    "a scale": lambda y: y * 1.1,
    "one row": lambda y: torch.cat([y[:-1], y[:1]]),
    "one element": lambda y: y.index_put((torch.tensor(7), torch.tensor(2)), y.abs().max() * 2),
    "a NaN": lambda y: y.index_fill(0, torch.tensor(3), torch.nan),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_shows_beside_a_masks_fill(fault, dtype):
    def model(x, gate, experts):
        return [(x @ gate.T).masked_fill(x[:, :4] > 1.5, torch.finfo(dtype).min / 4)]

    def engine(x, gate, experts):
        return [FAULTS[fault](x @ gate.T).masked_fill(x[:, :4] > 1.5, torch.finfo(dtype).min / 4)]

    assert all(differences(model, sample(0, dtype), engine))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_fault_shows_behind_routing(dtype):
    assert all(differences(routes, sample(0, dtype), lambda x, g, e: routes(x, g.roll(1, 0), e)))


def test_one_nan_of_pytorchs_does_not_excuse_all():
    x = torch.rand(8, 8) + 0.1
    x[2, 3] = -1
    assert all(differences(lambda x: [x.log()], [x], lambda x: [x.log() * torch.nan]))
    assert not any(
        differences(lambda x: [x.log()], [x], lambda x: [x.log() + x.log().sum(1, True) * 0])
    )


@pytest.mark.parametrize(("error", "is_wrong"), [(500, True), (0.01, False)])
def test_a_fault_shows_where_the_peers_do_not_fit(monkeypatch, error, is_wrong):
    def runs_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Peers, "_run", runs_out)
    found = differences(lambda x: [x * 2], [torch.randn(8, 8)], lambda x: [x * 2 + error])
    assert any(found) == is_wrong
