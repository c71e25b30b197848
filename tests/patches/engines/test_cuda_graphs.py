import copy
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from support.harness import OPTIONS, as_module, compile_model, dim, on_device, rand, torch_tensorrt
from torch import nn

from trt_patches import upstream
from trt_patches.patches.engines.cuda_graphs import driver
from trt_patches.patching.edits import Edits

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


@pytest.fixture
def runs():
    """A list that grows whenever Python calls an engine."""
    calls = []

    def count(inner, *args):
        calls.append(None)
        return inner(*args)

    with Edits() as edits:
        edits.intercept(upstream.hook("call_engine"), count, outermost=True)
        yield calls


@pytest.fixture(params=["by default", "when enabled"])
def captured(request, runs):
    @contextmanager
    def enter(compiled):
        is_default = request.param == "by default"
        manager = nullcontext if is_default else torch_tensorrt.runtime.enable_cudagraphs
        with manager(compiled) as module:
            yield module, runs

    return enter


def agree(module, model, cache, *rest):
    theirs = cache.clone()
    torch.testing.assert_close(module(cache, *rest), model(theirs, *rest))
    torch.testing.assert_close(cache, theirs)


@pytest.mark.parametrize("pytorch", [set(), {"torch.ops.aten.erf.default"}], ids=["whole", "split"])
def test_state_advances_once_for_each_call(pytorch, captured):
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
    torch.testing.assert_close(compiled(keys[1]), eager(keys[1]))


def test_each_cache_gets_its_own_graph(captured):
    caches = [sample()[0] for _ in range(3)]
    caches.append(sample()[0].transpose(0, 1))
    with captured(compile_model(step, sample())) as (module, runs):
        for position in range(5):
            runs.clear()
            for cache in caches:
                agree(module, step, cache, *sample(position)[1:])
        assert not runs


def test_a_returned_cache_is_the_callers_own(captured):
    def returning(cache, position, key):
        return step(cache, position, key), cache

    cache = sample()[0]
    with captured(compile_model(returning, sample())) as (module, _):
        assert all(module(cache, *sample(n)[1:])[1] is cache for n in range(5))


def test_other_sizes(captured):
    batch = {0: dim("batch", 2, 8)}
    inputs = {n: sample(batch=n) for n in (2, 5)}
    with captured(compile_model(step, sample(), (batch, None, batch))) as (module, _):
        for position, n in enumerate([2, 2, 2, 2, 5, 5, 5, 5, 2, 2, 5]):
            agree(module, step, inputs[n][0], *sample(position, n)[1:])


def test_keywords_in_another_order(captured):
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


def test_bad_input_is_refused_and_writes_nothing(captured):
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
def test_a_module_that_waits_for_the_gpu_is_right(waits, captured):
    def model(cache, position, key):
        return waits(step(cache, position, key.round()))

    cache = sample()[0].round()
    with captured(compile_model(model, sample())) as (module, _):
        for position in range(6):
            agree(module, model, cache, *sample(position)[1:])
    assert torch.rand(9, device="cuda").std() > 0
    torch.cuda.empty_cache()


def test_threads_on_their_own_streams(captured):
    def serve(_):
        with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
            cache = torch.zeros(2, 2, 16, 8, device="cuda")
            for position in range(100):
                agree(module, step, cache, *sample(position % 16)[1:])

    with captured(compile_model(step, sample())) as (module, _), ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(serve, range(4)))) == 4


def perceptron():
    return as_module(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8)))


ROWS = ({0: dim("rows", 1, 64)},)
PLACEMENTS = pytest.mark.parametrize(
    "pytorch", [set(), {"torch.ops.aten.tanh.default"}], ids=["whole", "split"]
)


def near(got, want):
    torch.testing.assert_close(got, want, atol=1e-2, rtol=0)


@PLACEMENTS
def test_sizes_alternate_and_results_stay_valid(pytorch, captured):
    model = perceptron()
    compiled = compile_model(model, [rand(8, 32)], ROWS, torch_executed_ops=pytorch)
    inputs = on_device([rand(n, 32) for n in (8, 8, 8, 1, 41, 8, 41, 41, 41, 1) * 6])
    with captured(compiled) as (module, runs):
        near([module(x) for x in inputs], [model(x) for x in inputs])
        for _ in range(200):
            module(inputs[0])
        runs.clear()
        near(module(inputs[1]), model(inputs[1]))
        near(module(inputs[2]), model(inputs[2]))
        assert len(runs) <= 4  # a graph may be renewed once
        compiled.forward(inputs[4])  # this gives the engines other sizes behind the graphs' back
        near(module(inputs[1]), model(inputs[1]))


def test_memory_is_bounded_over_many_sizes():
    model = perceptron()
    compiled = compile_model(model, [rand(8, 32)], ROWS)
    for rows in [*range(1, 65)] * 6:
        [x] = on_device([rand(rows, 32)])
        near(compiled(x), model(x))
    assert len(compiled._compiled_call_impl._captured) <= 16


def test_other_threads_may_synchronize_and_draw_random_numbers():
    model = perceptron()
    compiled = compile_model(model, [rand(8, 32)], ROWS)

    def serve(number):
        with torch.cuda.stream(torch.cuda.Stream()) if number % 2 else nullcontext():
            for rows in [*range(1 + number, 33, 4)] * 3:
                for _ in range(4):
                    x = torch.randn(rows, 32, device="cuda")
                    near(compiled(x), model(x))
                    torch.cuda.synchronize()
                torch.cuda.empty_cache()

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(serve, range(4)))) == 4


def test_hooks_and_new_weights_take_effect(runs):
    model, [x] = perceptron(), on_device([rand(8, 32)])
    compiled = compile_model(model, [x], torch_executed_ops={"torch.ops.aten.linear.default"})
    for _ in range(4):
        compiled(x)
    with compiled.register_forward_hook(lambda module, args, result: result + 1):
        near([compiled(x) for _ in range(4)], [model(x) + 1] * 4)
    for _ in range(4):
        compiled(x)
    for weight in compiled.parameters():
        weight.data = torch.zeros_like(weight)
    assert not compiled(x).any()


def test_a_result_from_an_outdated_graph_is_dropped():
    model, [x] = perceptron(), on_device([rand(8, 32)])
    compiled = compile_model(model, [x], torch_executed_ops={"torch.ops.aten.linear.default"})
    near([compiled(x) for _ in range(4)], [model(x)] * 4)
    seen = []
    with compiled.register_forward_hook(lambda module, args, result: seen.append(result)):
        result = compiled(x)
    assert len(seen) == 1
    assert seen[0] is result
    near([compiled(x) for _ in range(4)], [model(x)] * 4)
    with compiled._run_on_acc_1.register_forward_hook(lambda module, args, result: result * 0):
        near(compiled(x), model[2].bias.expand(8, -1))


def test_an_outdated_graph_never_sees_indices_that_a_new_hook_mends():
    model = as_module(nn.Sequential(nn.Embedding(4, 8), nn.Tanh()))
    [ids] = on_device([torch.arange(4)])
    compiled = compile_model(model, [ids], torch_executed_ops={"torch.ops.aten.embedding.default"})
    near([compiled(ids) for _ in range(4)], [model(ids)] * 4)
    compiled.register_forward_pre_hook(lambda module, args: (args[0] % 4,), prepend=True)
    near(compiled(ids + 400), model(ids))


def test_weights_that_change_under_torch_compile(runs):
    model, [x] = perceptron(), on_device([rand(8, 32)])
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="torch_tensorrt", options=OPTIONS)
    with torch.no_grad():
        for _ in range(4):
            runs.clear()
            compiled(x)
        assert not runs
        assert torch.equal(compiled(x), compiled(x))
        near(compiled(x + 1), model(x + 1))


def test_random_numbers_are_new_in_each_call():
    compiled, [x] = (
        compile_model(lambda x: x.sin() + torch.rand_like(x), [rand(9)]),
        [torch.ones(9)],
    )
    results = [compiled(x.cuda()) for _ in range(6)]
    assert not torch.equal(results[-1], results[-2])


def test_a_copy_and_the_users_own_capture():
    model, [x] = perceptron(), on_device([rand(8, 32)])
    compiled = compile_model(model, [x])
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):
            compiled(x)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.mul_(2), graph.replay()
    near(result, model(x))
    copied = copy.deepcopy(compiled)
    near([copied(x) for _ in range(4)], [model(x)] * 4)
    del compiled, copied, graph
    gc.collect()
    torch.cuda.empty_cache()


def test_a_graph_is_renewed_while_kernels_are_specialized():
    model, [x] = perceptron(), on_device([rand(5, 32)])
    compiled = compile_model(model, [rand(8, 32)], ROWS)
    for _ in range(50):
        near(compiled(x.normal_()), model(x))
        time.sleep(0.1)


def test_a_forward_that_is_replaced_later_runs():
    model, [x] = perceptron(), on_device([rand(8, 32)])
    compiled = compile_model(model, [x])
    for _ in range(4):
        compiled(x)
    inner, scales = compiled.forward, iter(range(9))
    compiled.forward = lambda x: inner(x) * next(scales)
    near([compiled(x) for _ in range(4)], [model(x) * n for n in range(4)])


def test_a_graph_keeps_no_deleted_model_alive():
    torch._dynamo.reset()
    weights, [x] = [], on_device([rand(8, 32)])
    for _ in range(3):
        model = perceptron()
        for weight in model.parameters():
            weight.normal_(0, 0.1)
        compiled = torch.compile(model, backend="torch_tensorrt", options=OPTIONS)
        near([compiled(x) for _ in range(4)], [model(x)] * 4)
        weights.append(weakref.ref(weight))
    del model, compiled, weight
    gc.collect()
    assert weights[1]() is None


def test_calls_that_go_around_the_graph_on_other_streams():
    model = perceptron()
    compiled = compile_model(model, [rand(8, 32)], ROWS)

    def serve(job):
        call, rows = job
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            for _ in range(200):
                x = torch.randn(rows, 32, device="cuda")
                near(call(x), model(x))

    with ThreadPoolExecutor(3) as pool:
        assert len([*pool.map(serve, [(compiled, 8), (compiled.forward, 41), (compiled, 8)])]) == 3


def unusual_results(x, nothing):
    y = (x * 2).logcumsumexp(1)
    return x.sin(), y.mT, (y * 2).logcumsumexp(0)[::2], nothing * 2


def test_inputs_and_results_of_any_layout_at_any_address(runs):
    x, nothing = on_device([rand(6, 6), rand(0, 3)])
    views = {"torch.ops.aten.permute.default", "torch.ops.aten.slice.Tensor"}
    compiled = compile_model(unusual_results, [x, nothing], torch_executed_ops=views)
    inputs = [x, x, x.mT, x[:1].expand(6, 6), x.repeat(1, 2)[:, 1::2], torch._neg_view(x)]
    inputs += [torch.randn(37, device="cuda")[1:].view(6, 6) for _ in range(200)]
    compiled(x, nothing), compiled(x, nothing), runs.clear()
    torch.cuda._sleep(200_000_000)  # every address changes while earlier launches still wait
    results = [compiled(each, nothing) for each in inputs]
    torch.testing.assert_close(results, [unusual_results(each, nothing) for each in inputs])
    assert not runs


def test_memory_that_was_given_back_between_calls(runs):
    compiled = compile_model(torch.sin, [rand(2**20)])
    for number in range(12):
        runs.clear()
        gap = torch.empty(number // 2 * 2**22, device="cuda")
        x = torch.randn(2**20, device="cuda")
        torch.testing.assert_close(compiled(x), x.sin())
        del x, gap
        torch.cuda.empty_cache()
    assert not runs


def test_memory_that_a_graph_cannot_copy(monkeypatch, runs):
    model, [x] = perceptron(), on_device([rand(8, 32)])
    compiled = compile_model(model, [x])
    compiled(x), compiled(x), runs.clear()
    with monkeypatch.context() as refusing:
        refusing.setattr(driver.Graph, "move", lambda *args: False)
        near(compiled(x * 2), model(x * 2))
    near(compiled(x * 3), model(x * 3))
    assert len(runs) == 1


def many_writes(caches, at, new):
    for number, cache in enumerate(caches):
        cache[at if number % 3 else at.int()] = new * number
    caches[1][at + 1], caches[1][at] = new, -new
    return new.sum()


def test_writes_side_by_side(runs):
    mine, theirs = ([*torch.zeros(8, 64, 4096, device="cuda")] for _ in range(2))
    at, new = on_device([torch.arange(32), rand(32, 4096)])
    compiled = compile_model(many_writes, [[cache.clone() for cache in mine], at, new])
    for start in range(20):
        runs.clear()
        for run, caches in ((compiled, mine), (many_writes, theirs)):
            run(caches, at + start, new + start)
        torch.testing.assert_close(mine, theirs)
    assert not runs


def test_a_deep_copy_has_its_own_graphs_and_state(runs):
    model, [key] = as_module(Stateful()), on_device([rand(1, 2, 1, 8)])
    compiled = compile_model(Stateful(), [key])
    for _ in range(3):
        near(compiled(key), model(key))
    copied, twin = copy.deepcopy(copy.deepcopy(compiled)), copy.deepcopy(model)
    for _ in range(3):
        near(copied(key * 2), twin(key * 2))
    runs.clear()
    for _ in range(3):
        near(compiled(key), model(key))
        near(copied(key * 3), twin(key * 3))
    assert not runs


def test_a_module_and_its_deep_copy_take_turns_with_other_sizes():
    model, [few, many] = perceptron(), on_device([rand(3, 32), rand(9, 32)])
    compiled = compile_model(model, [rand(8, 32)], ROWS)
    calls = [(compiled, many), (copy.deepcopy(compiled), few)]

    def repeat(call):
        module, x = call
        near([module(x) for _ in range(20)], [model(x)] * 20)

    for call in calls * 2:
        repeat(call)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(torch.no_grad()(repeat), calls * 3))
