import collections
import copy
import dataclasses
import io
import math
import os

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.harness import (
    DEVICE,
    OPTIONS,
    as_module,
    compile_model,
    dim,
    on_device,
    python,
    rand,
    torch_tensorrt,
    upstream,
)
from support.saving import load, reloaded, save
from torch import nn
from torch.testing import assert_close

import trt_patches

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(
    not upstream.hook("features").torch_tensorrt_runtime, reason="needs the C++ runtime"
)


def ranged(low, usual, high, dtype=torch.float32):
    return torch_tensorrt.Input(min_shape=low, opt_shape=usual, max_shape=high, dtype=dtype)


def compiled_from(model, **inputs):
    return torch_tensorrt.compile(as_module(model), **inputs, **OPTIONS)


def on_gpu(*shape):
    return rand(*shape).to(DEVICE)


def engines_in(loaded):
    return sum(name.endswith("_engine") for name in vars(loaded))


@pytest.fixture(scope="module")
def doubling():
    return compile_model(lambda x: x * 2, (rand(6, 4),), ({0: dim(high=16)},))


@pytest.mark.parametrize("inputs", ["none", "tensors", "ranges", "not retraced"])
def test_the_range_survives_whatever_inputs_are_given(doubling, inputs):
    settings = {
        "tensors": {"arg_inputs": [on_gpu(6, 4)]},
        "ranges": {"inputs": [ranged((2, 4), (6, 4), (16, 4))]},
        "not retraced": {"retrace": False},
    }
    loaded = reloaded(doubling, **settings.get(inputs, {}))
    assert engines_in(loaded) == 1
    for x in (on_gpu(2, 4), on_gpu(16, 4), on_gpu(4, 7).T):
        assert_close(loaded(x), x * 2)
    with pytest.raises(ValueError, match="from 1 to 16"):
        loaded(on_gpu(17, 4))


def test_an_encoder_keeps_its_ranges_and_the_names_of_its_outputs():
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    bert = as_module(transformers.BertModel(config))
    tokens = ranged((1, 1), (2, 8), (4, 32), torch.int64)
    loaded = reloaded(compiled_from(bert, inputs=[tokens, tokens]))
    for size in ((1, 1), (3, 9), (4, 32)):
        ids = torch.randint(50, size, device=DEVICE)
        got = loaded(ids, torch.ones_like(ids))
        assert type(got) is dict
        assert_close(got, dict(bert(ids, torch.ones_like(ids))), rtol=0, atol=2e-3)
    with pytest.raises(ValueError, match="to go with axis 1"):
        loaded(ids, ids[:, :5])


def test_a_size_passes_between_engines_and_pytorch():
    def model(x):
        y = torch.cat([x, x * 2]).tanh()
        steps = torch.arange(y.shape[0], device=x.device)
        return (y * steps[:, None]).reshape(y.shape[0], 2, 4).sum(1), y.shape[0]

    for excluded in (aten.arange.start_step, aten.sym_size.int):
        compiled = compile_model(model, (rand(6, 8),), ({0: dim()},), torch_executed_ops={excluded})
        loaded = reloaded(compiled)
        for x in (on_gpu(2, 8), on_gpu(64, 8)):
            assert_close(loaded(x), model(x), rtol=0, atol=1e-4)


def test_a_size_that_reaches_an_engine_as_the_length_of_a_vector():
    def model(x):
        return (x * 2).flatten(0, 1).logcumsumexp(1).reshape(x.shape).sum(1)

    loaded = reloaded(compile_model(model, (rand(3, 5, 8),), ({0: dim("b", 1), 1: dim()},)))
    for x in (on_gpu(1, 2, 8), on_gpu(7, 64, 8)):
        assert_close(loaded(x), model(x), rtol=0, atol=1e-3)


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("cache", torch.zeros(1, 2, 8, 4))

    def forward(self, totals, x, position):
        self.cache.index_copy_(2, position, self.linear(self.linear(x).sin()))
        totals[1:, 0] += x.sum()
        return self.cache.sum(2)


@pytest.mark.parametrize("excluded", [set(), {aten.linear.default, aten.addmm.default}])
def test_writes_survive_and_the_state_is_the_loaded_programs_own(excluded):
    def sample(position):
        return on_device((torch.ones(3, 2), rand(1, 2, 1, 4), torch.tensor([position])))

    eager = as_module(Step())
    with torch.inference_mode():
        compiled = compile_model(eager, sample(0), torch_executed_ops=excluded)
        save(compiled, file := io.BytesIO())
    loaded = load(file)
    for inputs in map(sample, range(3)):
        theirs = on_device(inputs)
        with torch.no_grad():
            assert_close((loaded(*inputs), inputs), (eager(*theirs), theirs), rtol=0, atol=2e-3)
    assert_close(loaded.get_buffer("cache"), eager.cache, rtol=0, atol=2e-3)
    assert not compiled.get_buffer("cache").any()
    assert len(list(loaded.parameters())) == (2 if excluded else 0)


def test_an_engine_that_only_writes_is_kept():
    class Store(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(1, 2, 8, 4))

        def forward(self, x):
            self.cache[:, :, 2:3] = x

    x = on_gpu(1, 2, 1, 4)
    loaded = reloaded(compile_model(Store(), (x,)))
    loaded(x)
    assert_close(loaded.get_buffer("cache")[:, :, 2:3], x)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    rest: torch.Tensor = None


torch.export.register_dataclass(Scores)


class Nested(nn.Module):
    def forward(self, x, scale, steps=1):
        for _ in range(steps):
            x = x * scale
        return [Pair(x - 1, x + 1), {"scores": Scores(x.sin()), "none": None}], x.max(0)


def test_keywords_fixed_values_and_nested_outputs():
    x, scale = on_gpu(3, 2), on_gpu(2)
    compiled = compiled_from(Nested(), arg_inputs=[x], kwarg_inputs={"steps": 2, "scale": scale})
    y = x * scale * scale
    want = [{"low": y - 1, "high": y + 1}, {"scores": {"best": y.sin()}, "none": None}]
    loaded = reloaded(compiled)
    largest = {"values": y.amax(0), "indices": y.argmax(0)}
    assert_close(loaded(x, steps=2, scale=scale), (want, largest))
    with pytest.raises(RuntimeError, match="equal to 2"):
        loaded(x, steps=3, scale=scale)


def test_the_inputs_given_to_save_say_which_are_keywords():
    class Difference(nn.Module):
        def forward(self, a, b, c):
            return a - b * 2 + c * 3

    a, b, c = on_gpu(3, 2)
    compiled = compiled_from(Difference(), inputs=[a, b, c])
    loaded = reloaded(compiled, arg_inputs=[a], kwarg_inputs={"c": c, "b": b})
    assert_close(loaded(a, c=c, b=b), a - b * 2 + c * 3)
    with pytest.raises(ValueError, match=r"the module takes \['a', 'b', 'c'\]"):
        reloaded(compiled, arg_inputs=[a])


def test_sizes_that_depend_on_the_data_and_a_branch():
    def model(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,))
        return y[y > 0] + 1

    loaded = reloaded(compile_model(model, (rand(6),)))
    for x in (on_gpu(6).abs(), -on_gpu(6).abs()):
        assert_close(loaded(x), model(x))


@pytest.mark.once
def test_a_fresh_process_needs_neither_the_patches_nor_transformers(tmp_path):
    class Model(nn.Module):
        def forward(self, x):
            return transformers.modeling_outputs.BaseModelOutput(x.cumsum(0))

    sizes = ranged((1,), (4,), (8,))  # With no GPU, only a program without engines can be loaded.
    options = OPTIONS | {"min_block_size": 1 if DEVICE == "cuda" else 9}
    save(torch_tensorrt.compile(Model(), inputs=[sizes], **options), tmp_path / "model.pt2")
    script = f"""
import sys, torch
if torch.cuda.is_available():
    import torch_tensorrt
loaded = torch.export.load(sys.argv[1]).module()
print([loaded(torch.ones(n, device="{DEVICE}"))["last_hidden_state"].tolist() for n in (1, 3)])
assert not {{"trt_patches", "transformers"}} & sys.modules.keys()
"""
    assert "[[1.0], [1.0, 2.0, 3.0]]" in python("-c", script, tmp_path / "model.pt2").stdout


def test_a_failed_save_leaves_the_older_file_whole(doubling, tmp_path):
    path = tmp_path / "model.pt2"
    save(doubling, path)
    before = path.read_bytes()
    with pytest.raises((TypeError, AssertionError)):
        save(doubling, path, extra_files={"note": object()})
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == ["model.pt2"]


def test_a_new_file_keeps_the_link_the_permissions_and_the_extra_files(doubling, tmp_path):
    (path := tmp_path / "model.pt2").touch(0o640)
    (link := tmp_path / "current.pt2").symlink_to(path)
    save(doubling, str(link), extra_files={"note": "doubles"})
    torch.export.load(path, extra_files=(extra := {"note": ""}))
    assert (link.is_symlink(), path.stat().st_mode & 0o777, extra["note"]) == (
        True,
        0o640,
        "doubles",
    )
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        save(doubling, tmp_path / "missing/model.pt2")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4))

    def forward(self, x, *, scale):
        self.total += x.sum(0)
        return (x * scale if len(x) <= 4 else x + scale) + self.total


@pytest.fixture(scope="module")
def branching(tmp_path_factory):
    rows = ranged((1, 4), (3, 4), (9, 4))
    compiled = compiled_from(Branching(), inputs=[rows], kwarg_inputs={"scale": rows})
    save(compiled, path := tmp_path_factory.mktemp("parts") / "model.pt2")
    assert os.listdir(path.parent) == ["model.pt2"]
    return path


@pytest.mark.parametrize("is_named", [True, False], ids=["a path", "a buffer"])
def test_a_split_range_keeps_its_parts_and_their_one_state(branching, is_named):
    model = Branching().to(DEVICE)
    loaded = load(branching if is_named else io.BytesIO(branching.read_bytes()))
    for rows in (3, 9, 1, 5, 4, 2, 9, 9, 9, 3):
        x = on_gpu(rows, 4)
        assert_close(loaded(x, scale=x * 2), model(x, scale=x * 2))
    with pytest.raises(ValueError, match=r"shapes \[\[10, 4\].* to 4.*from 5 to 9"):
        loaded(on_gpu(10, 4), scale=on_gpu(10, 4))
    assert python("-m", "trt_patches", "status", str(branching)).stdout.count("engines: 1") == 2


def test_without_the_library_the_first_part_loads_and_refuses_the_others_sizes(branching):
    with trt_patches.disabled():
        loaded, x = load(branching), on_gpu(3, 4)
        assert_close(loaded(x, scale=x), x * x + x.sum(0))
        with pytest.raises((RuntimeError, AssertionError), match=r"only for|<= 4"):
            loaded(on_gpu(5, 4), scale=on_gpu(5, 4))


def test_a_loaded_program_refuses_the_sizes_that_its_model_did():
    def model(x):
        assert len(x) % 3 == 0
        return x * 2

    loaded = reloaded(compiled_from(model, inputs=[ranged((6,), (9,), (30,))]))
    for _ in range(4):
        assert_close(loaded(x := on_gpu(12)), x * 2)
    with pytest.raises(RuntimeError, match="only for"):
        loaded(on_gpu(13))


@pytest.mark.parametrize(
    "is_long",
    [lambda n: n / 3 > 2.5, lambda n: math.floor(n * 0.3) % 2, lambda n: math.ceil(n / 4) % 2],
    ids=["quotient", "floor", "ceiling"],
)
def test_a_path_that_floats_decide(is_long):
    def model(x):
        return x + 1 if is_long(x.shape[0]) else x * 2

    loaded = reloaded(compiled_from(model, inputs=[ranged((2,), (5,), (14,))]))
    for length in range(2, 15):
        assert_close(loaded(x := on_gpu(length)), model(x))


def test_a_dict_in_another_order():
    specs = {"a": ranged((1,), (3,), (6,)), "b": ranged((1,), (2,), (5,))}
    loaded = reloaded(compiled_from(lambda d: d["a"].sum() - d["b"], inputs=[specs]))
    a, b = on_gpu(6), on_gpu(2)
    for _ in range(4):
        assert_close(loaded({"b": b, "a": a}), a.sum() - b)


def test_a_loaded_split_range_is_copied_but_not_saved_as_its_first_part(branching, tmp_path):
    x = on_gpu(7, 4)
    assert_close(copy.deepcopy(load(branching))(x, scale=x), x + x + x.sum(0))
    with pytest.raises(trt_patches.PatchError, match="Copy its file"):
        torch_tensorrt.save(torch.export.load(branching), tmp_path / "again.pt2")


def test_a_part_for_a_size_of_one():
    def model(x):
        return x + 1 if len(x) == 1 else x.cumsum(0)

    loaded = reloaded(compiled_from(model, inputs=[ranged((1, 2), (3, 2), (8, 2))]))
    for rows in (1, 2, 8):
        assert_close(loaded(x := on_gpu(rows, 2)), model(x))


def test_sizes_that_run_in_the_model_itself_are_refused_before_anything_is_written(tmp_path):
    with pytest.warns(trt_patches.PatchWarning, match="too many paths"):
        compiled = compiled_from(lambda x: sum(x), inputs=[ranged((2,), (3,), (30,))])
    with pytest.raises(trt_patches.PatchError, match="a file cannot hold"):
        save(compiled, tmp_path / "model.pt2")
    assert not os.listdir(tmp_path)


def test_a_copy_saves_too_and_saving_leaves_the_module_as_it_was(doubling):
    code, x = doubling.code, on_gpu(3, 4)
    assert_close(reloaded(copy.deepcopy(doubling))(x), x * 2)
    reloaded(doubling)
    assert doubling.code == code
    assert_close(doubling(x), x * 2)


def test_a_cache_in_the_outputs_is_a_dict():
    class Cache:
        def __init__(self, keys):
            self.keys, self.length = keys, keys.shape[0]

    loaded = reloaded(compiled_from(lambda x: Cache(x * 2), inputs=[ranged((1,), (4,), (8,))]))
    assert_close(loaded(x := on_gpu(3)), {"keys": x * 2, "length": 3})


def test_a_reloaded_export_that_is_compiled_and_saved_in_inference_mode():
    model, x = as_module(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).half()), on_gpu(3, 4).half()
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    with torch.inference_mode():
        program = torch.export.load(io.BytesIO(file.getvalue()))
        loaded = reloaded(torch_tensorrt.dynamo.compile(program, [x], **OPTIONS), inputs=[x])
        assert_close(loaded(x), model(x), atol=4e-3, rtol=0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(4, 32, 3, padding=1), nn.Conv2d(64, 4, 3, padding=1)
        self.time, self.norm = nn.Linear(16, 32), nn.GroupNorm(8, 32)
        self.query, self.pairs = nn.Linear(32, 32), nn.Linear(24, 64)

    def forward(self, latent, step, text):
        angles = step.expand(2)[:, None] * torch.exp(-torch.arange(8, device=step.device).float())
        skip = self.enter(latent)
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(skip.dtype))
        x = F.avg_pool2d(F.silu(self.norm(skip + time[:, :, None, None])), 2).flatten(2).mT
        parts = self.query(x), *self.pairs(text).chunk(2, 2)
        heads = [part.unflatten(2, (2, 16)).transpose(1, 2) for part in parts]
        x = x + F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = F.interpolate(x.mT.reshape(2, 32, 4, 4), scale_factor=2.0)
        return (self.leave(torch.cat([x, skip], 1)),)


def test_a_denoiser_with_a_scalar_time_step():
    def sample(step):
        return on_device([rand(2, 4, 8, 8).half(), torch.tensor(step), rand(2, 7, 24).half()])

    model = as_module(Denoiser().half())
    with torch.inference_mode():
        loaded = reloaded(compile_model(model, sample(981.0)), inputs=list(sample(981.0)))
        for inputs in (sample(981.0), sample(21.0)):
            assert_close(loaded(*inputs), model(*inputs), atol=0.03, rtol=0)


def test_a_users_own_export_still_refuses_its_other_path():
    model = as_module(lambda x: x * 2 if x.shape[0] % 2 == 0 else x + 1)
    x, sizes = rand(10, 4).to(DEVICE), [({0: torch.export.Dim.DYNAMIC(max=32)},)]
    program = torch.export.export(model, (x,), dynamic_shapes=sizes)
    loaded = reloaded(torch_tensorrt.dynamo.compile(program, [x], **OPTIONS))
    torch.testing.assert_close(loaded(x[:6]), x[:6] * 2)
    with pytest.raises((ValueError, RuntimeError), match="sizes where"):
        loaded(x[:7])


def test_a_shape_and_uniform_noise_among_the_results():
    [x] = on_device([rand(64)])
    compiled = compile_model(lambda x: (x.shape, torch.zeros_like(x).uniform_()), (x,))
    shape, noise = reloaded(compiled)(x)
    assert shape == (64,)
    assert 0 <= noise.min() < noise.max() < 1


def test_a_file_that_could_not_be_loaded_is_not_written(tmp_path):
    compiled = compile_model(lambda x: (x.sin(), "label"), (rand(3),))
    with pytest.raises(ValueError, match="returns a string, such as 'label'"):
        save(compiled, tmp_path / "model.pt2")
    assert not [*tmp_path.iterdir()]
