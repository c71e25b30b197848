"""Compiled modules have eager's side effects."""

import pickle

import pytest
import torch
from support.harness import (
    DEVICE,
    FRONTENDS,
    OPTIONS,
    as_module,
    check,
    compile_model,
    dim,
    export,
    on_device,
    rand,
    seen,
    torch_tensorrt,
    upstream,
)
from torch import nn

import trt_patches


def indexed(x, i, v):
    x[:, i] = v
    return v * 2


def returned(x, i, v):
    x[:, i] = v * 2
    return x


def read_before_and_after(x, i, v):
    before = x[:, 1:3].clone()
    x[:, i] = v
    return before, x * 2


def through_views(x, i, v):
    x[1].T[:, i] = v[0].T * 2
    x.view(2, -1)[0, 1::3] += 1
    return x[1]


def copied(x, i, v):
    x.index_copy_(1, i, v)
    return x.amax(1)


def added(x, i, v):
    x.index_add_(1, i * 0, v.round())
    return v + 1


def masked(x, i, v):
    x[x > 0] = 0.5
    return v + 1


def sliced(x, i, v):
    x[:, -3:-1] = v
    x[0, 0] = 3
    return v + 1


def whole(x, i, v):
    x.add_(1)
    v.copy_(x[:, :2])
    return i + 1


def swapped(x, i, v):
    old = x[:, :2].clone()
    x[:, :2] = v
    v.copy_(old)
    return i + 1


def twice(x, i, v):
    x[:, i] = v
    x[:, i + 1] = x[:, i] * 2
    return i + 1


def only_a_clone(x, i, v):
    y = x.clone()
    y[:, i] = v
    return y + x


def nothing_returned(x, i, v):
    x[:, i] = v * 2


WRITES = [
    indexed,
    returned,
    read_before_and_after,
    through_views,
    copied,
    added,
    masked,
    sliced,
    whole,
    swapped,
    twice,
    only_a_clone,
    nothing_returned,
]


def sample(length=8):
    return rand(2, length, 4), torch.tensor([5, 1]), rand(2, 2, 4)


@pytest.mark.parametrize("model", WRITES)
@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
@pytest.mark.sample(14)
def test_inputs(model, frontend):
    check(model, [sample(), sample()], frontend=frontend)


@pytest.mark.parametrize("model", [indexed, through_views, sliced, masked])
@pytest.mark.parametrize("frontend", ["top", "torch.compile"])
@pytest.mark.sample(4)
def test_inputs_of_dynamic_size(model, frontend):
    check(
        model,
        [sample(9), sample(12)],
        [{1: dim("n", 8, 16)}, None, None],
        frontend=frontend,
    )
    assert seen.layers


def test_the_returned_tensor_is_the_callers():
    inputs = on_device(sample())
    assert compile_model(returned, sample())(*inputs) is inputs[0]


def test_the_caller_may_pass_a_strided_view():
    _, i, v = on_device(sample())
    storage = torch.zeros(2, 8, 8, device=DEVICE)
    compile_model(indexed, sample())(storage[..., ::2], i, v)
    assert torch.equal(storage[:, i, ::2], v)
    assert not storage[..., 1::2].any()


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Module()
        self.layer.register_buffer("keys", torch.zeros(1, 2, 8, 4))
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64), persistent=False)

    def forward(self, key):
        self.layer.keys.index_copy_(2, self.count, key)
        self.count += 1
        return self.layer.keys.amax(2) * self.count


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.ones(1, 2, 1, 4))

    def forward(self, key):
        self.state = self.state * 2 + key
        return self.state


KEYS = [(rand(1, 2, 1, 4),) for _ in range(4)]


@pytest.mark.parametrize("model", [Cache, Recurrent])
@pytest.mark.parametrize("frontend", FRONTENDS)
def test_buffers_across_calls(model, frontend):
    compiled = compile_model(model(), KEYS[0], frontend=frontend)
    trt_patches.verify(
        as_module(model()), compiled, [on_device(key) for key in KEYS], atol=1e-6
    ).raise_if_failed()
    eager = as_module(model())
    results = [(compiled(*on_device(key)), eager(*on_device(key))) for key in KEYS]
    torch.testing.assert_close(*zip(*results, strict=True))
    assert seen.layers


def test_compiling_does_not_write():
    model, inputs = as_module(Cache()), on_device(KEYS[0])
    torch_tensorrt.compile(model, inputs=list(inputs), **OPTIONS)
    assert not model.count.any()
    assert not model.layer.keys.any()


@pytest.mark.parametrize("model", [indexed, sliced, added])
def test_a_write_that_nothing_reads_never_passes_the_tensor_through_an_engine(model):
    compiled = check(model, [sample(1000)])
    cache = compiled.graph.find_nodes(op="placeholder")[0]
    assert all(user.op != "call_module" for user in cache.users)
    writes = compiled.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    assert all(write.args[0] is not cache for write in writes)


@pytest.mark.skipif(not upstream.has("will_alias"), reason="the aliased cache path came with 2.14")
def test_upstreams_aliased_cache_update_is_kept():
    def model(cache, key):
        cache[:, :, 3:4] = key
        return cache * 2

    check(model, [(rand(1, 2, 8, 4), rand(1, 2, 1, 4))] * 2)
    assert seen.of_kind("KV_CACHE_UPDATE")


def test_a_write_survives_when_everything_falls_back():
    check(returned, [sample()], min_block_size=50, pytorch=["mul"])
    check(returned, [sample()], min_block_size=50, pytorch=["mul"], frontend="torch.compile")
    assert not seen.layers


def test_a_write_survives_a_failed_build_under_torch_compile(monkeypatch):
    from trt_patches.network import Net

    monkeypatch.setattr(Net, "weights", None)
    trt_patches.apply(skip="safety_net")
    check(
        read_before_and_after,
        [sample()],
        frontend="torch.compile",
        pass_through_build_failures=False,
        pytorch=["mul", "setitem", "clone"],
    )


def test_overlapping_inputs_under_torch_compile_run_in_pytorch():
    def model(a, b):
        a.add_(1)
        return b * 2

    x = torch.zeros(4, device=DEVICE)
    with pytest.warns(trt_patches.PatchWarning, match="shares memory"):
        result = compile_model(model, (x, x), frontend="torch.compile")(x, x[:])
    assert result.tolist() == [2] * 4


def test_a_bare_engine_names_the_tensor_whose_write_is_lost(monkeypatch):
    monkeypatch.setenv("TRT_PATCHES_STRICT", "1")
    inputs = on_device(KEYS[0])
    convert = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine
    with pytest.raises(trt_patches.PatchError, match=r"cannot write to .*layer\.keys"):
        convert(export(as_module(Cache()), inputs), inputs=list(inputs), **OPTIONS)


@pytest.mark.gpu
@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
def test_cuda_graphs(frontend):
    compiled, eager = (
        compile_model(read_before_and_after, sample(), frontend=frontend),
        as_module(read_before_and_after),
    )
    torch_tensorrt.runtime.set_cudagraphs_mode(True)
    try:
        trt_patches.verify(
            eager, compiled, [on_device(sample()) for _ in range(3)]
        ).raise_if_failed()
    finally:
        torch_tensorrt.runtime.set_cudagraphs_mode(False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "samples"),
    [(Cache(), KEYS), (lambda x: x.cumsum(-1)[..., -2:], KEYS)],
    ids=["state", "pure"],
)
def test_cuda_graphs_context(model, samples):
    eager = as_module(model)
    with torch_tensorrt.runtime.enable_cudagraphs(compile_model(model, samples[0])) as captured:
        for key in samples:
            torch.testing.assert_close(captured(*on_device(key)), eager(*on_device(key)))


class Keys(nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.register_buffer("keys", keys)

    def forward(self, position, key):
        self.keys.index_copy_(2, position, key)
        return self.keys.sum(-1) * 2


STEPS = [(torch.tensor([position]), rand(1, 4, 1, 16)) for position in range(3)]


def test_a_buffer_that_is_not_contiguous():
    check(Keys(torch.zeros(1, 8, 4, 16).transpose(1, 2)), STEPS)


def test_compiled_in_inference_mode_and_called_outside():
    eager = as_module(Keys(torch.zeros(1, 4, 8, 16)))
    with torch.inference_mode():
        compiled = compile_model(eager, STEPS[0])
    for step in map(on_device, STEPS):
        torch.testing.assert_close(compiled(*step), eager(*step))


def bump(a, b):
    a.add_(1)
    return b * 2


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_inputs_that_overlap_only_in_a_later_call(frontend):
    compiled = compile_model(bump, (rand(4), rand(4)), frontend=frontend)
    compiled(*on_device((rand(4), rand(4))))
    x = torch.zeros(8, device=DEVICE)
    with pytest.raises(ValueError, match="shares memory"):
        compiled(x[:4], x[3:7])
    assert not x.any()
    assert compiled(x[:4], x[4:]).tolist() == [0] * 4


def test_interleaved_views_do_not_overlap():
    x = torch.zeros(4, 2, device=DEVICE)
    assert compile_model(bump, (rand(4), rand(4)))(x[:, 0], x[:, 1]).tolist() == [0] * 4
    assert x.tolist() == [[1, 0]] * 4


def test_a_view_of_the_modules_own_buffer_as_an_input():
    compiled = compile_model(Keys(torch.zeros(1, 4, 8, 16)), STEPS[0])
    with pytest.raises(ValueError, match="writes to keys, which shares memory with key"):
        compiled(on_device(STEPS[0])[0], key=compiled.keys[:, :, :1])


def test_the_check_leaves_no_trace_in_a_pickle():
    hooks = compile_model(bump, (rand(4), rand(4)))._forward_pre_hooks
    assert hooks
    assert b"trt_patches" not in pickle.dumps(hooks)
