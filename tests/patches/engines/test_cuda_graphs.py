import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from support.harness import OPTIONS, as_module, compile_model, dim, on_device, rand, torch_tensorrt
from torch import nn

pytestmark = pytest.mark.gpu


def step(cache, position, key):
    cache[:, :, position] = key * 2
    return cache.sum(2)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 2, 16, 8))
        self.register_buffer("seen", torch.zeros(1, dtype=torch.int64))

    def forward(self, key):
        self.keys.index_copy_(2, self.seen.clone(), key)
        self.seen.add_(1)
        return {"total": self.keys.sum(2).erf() * 2, "count": (self.seen * 1,)}


def sample(position=0, batch=2):
    return on_device((rand(batch, 2, 16, 8), torch.tensor([position]), rand(batch, 2, 1, 8)))


@contextmanager
def captured(compiled):
    """The module, and a list that grows whenever Python runs one of its parts."""
    runs = []
    for part in compiled.children():
        part.register_forward_hook(lambda *_: runs.append(None))
    with torch_tensorrt.runtime.enable_cudagraphs(compiled) as module:
        yield module, runs


def agree(module, model, cache, *rest):
    theirs = cache.clone()
    torch.testing.assert_close(module(cache, *rest), model(theirs, *rest))
    torch.testing.assert_close(cache, theirs)


@pytest.mark.parametrize("pytorch", [set(), {"torch.ops.aten.erf.default"}], ids=["whole", "split"])
def test_state_advances_once_for_each_call(pytorch):
    eager, keys = as_module(Stateful()), on_device([rand(1, 2, 1, 8) for _ in range(6)])
    compiled = compile_model(Stateful(), keys[:1], torch_executed_ops=pytorch)
    with captured(compiled) as (module, runs):
        results = [module(key) for key in keys[:3]]
        runs.clear()
        results += [module(key) for key in keys[3:]]
        torch.testing.assert_close(results, [eager(key) for key in keys])
        assert not runs
        module.keys = torch.ones_like(module.keys)
        eager.keys.fill_(1)
        torch.testing.assert_close(module(keys[0]), eager(keys[0]))
    runs.clear()
    torch.testing.assert_close(compiled(keys[1]), eager(keys[1]))
    assert runs


def test_each_cache_gets_its_own_graph():
    caches = [sample()[0] for _ in range(3)]
    caches.append(sample()[0].transpose(0, 1))
    with captured(compile_model(step, sample())) as (module, runs):
        for position in range(5):
            runs.clear()
            for cache in caches:
                agree(module, step, cache, *sample(position)[1:])
        assert not runs


def test_a_returned_cache_is_the_callers_own():
    def returning(cache, position, key):
        return step(cache, position, key), cache

    cache = sample()[0]
    with captured(compile_model(returning, sample())) as (module, _):
        assert all(module(cache, *sample(n)[1:])[1] is cache for n in range(5))


def test_other_sizes():
    batch = {0: dim("batch", 2, 8)}
    inputs = {n: sample(batch=n) for n in (2, 5)}
    with captured(compile_model(step, sample(), (batch, None, batch))) as (module, _):
        for position, n in enumerate([2, 2, 2, 2, 5, 5, 5, 5, 2, 2, 5]):
            agree(module, step, inputs[n][0], *sample(position, n)[1:])


def test_keywords_in_another_order():
    class Step(nn.Module):
        def forward(self, cache, position, key):
            return step(cache, position, key)

    given = dict(zip(("cache", "position", "key"), sample(), strict=True))
    program = torch.export.export(Step(), (), copy.deepcopy(given))
    compiled = torch_tensorrt.dynamo.compile(program, kwarg_inputs=given, **OPTIONS)
    cache, position, key = given.values()
    with captured(compiled) as (module, _):
        for _ in range(5):
            position.add_(1)
            agree(lambda c, p, k: module(key=k, position=p, cache=c), step, cache, position, key)


def test_bad_input_is_refused_and_writes_nothing():
    cache, position, key = sample()
    with captured(compile_model(step, sample())) as (module, _):
        for _ in range(4):
            module(cache, position, key)
        before = cache.clone()
        with pytest.raises(ValueError, match="shares memory"):
            module(cache, position + 1, cache[:, :, 5:6])
        with pytest.raises(ValueError, match="float16"):
            module(cache, position + 1, key.half())
        assert torch.equal(cache, before)
        agree(module, step, cache, position + 1, key)


@pytest.mark.parametrize(
    "waits",
    [lambda x: torch.linalg.svdvals(x), lambda x: x.unique().sum()],
    ids=["in a library", "for a size"],
)
@pytest.mark.filterwarnings("ignore:.*cannot be one CUDA graph")
def test_a_module_that_waits_for_the_gpu_gets_a_graph_for_each_engine(waits):
    def model(cache, position, key):
        return waits(step(cache, position, key.round()))

    cache = sample()[0].round()
    with captured(compile_model(model, sample())) as (module, _):
        for position in range(6):
            agree(module, model, cache, *sample(position)[1:])
        assert torch_tensorrt.runtime.get_cudagraphs_mode()
    assert torch.rand(9, device="cuda").std() > 0
    torch.cuda.empty_cache()


def test_threads_on_their_own_streams():
    def serve(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
            cache = torch.zeros(2, 2, 16, 8, device="cuda")
            for position in range(100):
                agree(module, step, cache, *sample(position % 16)[1:])

    with captured(compile_model(step, sample())) as (module, _), ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(serve, range(4)))) == 4
