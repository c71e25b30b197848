"""What decides whether a graph is replayed. None of it needs a GPU."""

import gc

import pytest
import torch
from support.harness import compile_model, rand
from torch import nn

from trt_patches.patches.engines.cuda_graphs.calls import Kind, call_of
from trt_patches.patches.engines.cuda_graphs.watch import Watch
from trt_patches.upstream.pytorch import replace_call

pytestmark = pytest.mark.once


def test_calls_that_could_differ_have_different_keys():
    x = rand(2, 3)
    calls = [
        *(((value,), {}) for value in (x, x.half(), x[:1], [x], (x,), {"a": x}, nn.Parameter(x))),
        *(((x, value), {}) for value in (1, 1.0, True, 0.0, -0.0, None)),
        ((x,), {"a": x, "b": x[0]}),
        ((x,), {"b": x, "a": x[0]}),
    ]
    assert len({call_of(*call).key for call in calls}) == len(calls)
    assert call_of((x,), {}).key == call_of((x + 1,), {}).key
    assert call_of((x, object()), {}).key is None


@pytest.mark.parametrize("call", [((1, 2), {"a": 3}), (([1, {"b": 2}],), {"a": 3})])
def test_a_call_is_rebuilt_from_its_inputs(call):
    flat = call_of(*call)
    assert list(flat.inputs) == [1, 2, 3]
    assert flat.arguments(tuple(flat.inputs)) == call


def test_written_inputs_and_weights_are_used_in_place_and_no_weight_is_kept_alive():
    cache, key, weight = rand(4), rand(4), nn.Parameter(rand(4))
    kind = Kind(call_of((cache, key, weight), {}), key * 2, {id(cache)}, gpu=0)
    assert kind.copied == [1]
    assert kind.addresses((cache, rand(4), weight)) == kind.addresses((cache, key, weight))
    assert kind.addresses((key, key, weight)) != kind.addresses((cache, key, weight))
    del weight
    gc.collect()
    assert kind.lost_weights


def test_each_change_to_a_module_is_noticed():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    module = compile_model(model, [rand(2, 4)], torch_executed_ops={torch.ops.aten.linear.default})
    weight = next(module.parameters())
    changes = [
        lambda: setattr(weight, "data", weight + 1),
        module.recompile,
        lambda: replace_call(module._run_on_acc_1, torch.tanh),
        lambda: replace_call(module._run_on_acc_1, None),
        lambda: setattr(module, "_run_on_acc_1", nn.Identity()),
        lambda: module._run_on_gpu_0.register_forward_hook(lambda *_: None),
        lambda: setattr(module, "forward", torch.sin),
    ]
    assert not Watch(module).has_foreign_hooks()
    for change in changes:
        watch = Watch(module)
        weight.add_(1)  # a graph reads the new values
        assert watch.is_unchanged()
        change()
        assert not watch.is_unchanged()
    assert Watch(module).has_foreign_hooks()
