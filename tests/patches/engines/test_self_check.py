"""With no GPU, the evaluator stands in for the engines that are checked."""

import itertools
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    DEVICE,
    FRONTENDS,
    GPU,
    OPTIONS,
    as_module,
    compile_model,
    dim,
    on_device,
    rand,
    self_checking,
    torch_tensorrt,
    upstream,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import trt_patches
from trt_patches import PatchWarning, VerificationError
from trt_patches.check.judge import cases_of, judge
from trt_patches.diagnose.placement import placement
from trt_patches.patching.case import Case
from trt_patches.patching.compilation import during
from trt_patches.patching.edits import Edits
from trt_patches.reference.replay import Replay
from trt_patches.upstream.registry import override_converter

aten = torch.ops.aten
X = rand(4, 8).to(DEVICE)


@pytest.fixture
def edits():
    with self_checking(), Edits() as edits:
        yield edits


def plant(edits, operator, where=lambda node: True, instead=aten.tanh.default):
    """For those nodes, its converter becomes that of another operator."""
    wrong = upstream.hook("converters")[instead][0].converter_implementation
    override_converter(
        edits, operator, wrong, lambda node, _: where(node), lambda node: not where(node)
    )


def spoil_engines(edits, spoil, where=lambda graph: True):
    """`spoil(module, inputs, outputs)` follows each call of an engine, as a bad kernel would."""

    def convert(inner, module, *args, **kwargs):
        is_hit = where(module.graph)
        engine = inner(module, *args, **kwargs)
        if is_hit:
            engine.register_forward_hook(spoil)
        return engine

    ranked = edits.enter_context(Edits(rank=0))
    ranked.intercept(upstream.hook("convert_module"), convert)


def has(*operators):
    return lambda graph: set(operators) <= {node.target for node in graph.nodes}


def dies(*_):
    raise AssertionError("Failed to create execution context")


def ranged(*shapes, dtype=torch.float32):
    ends = dict(zip(("min_shape", "opt_shape", "max_shape"), shapes, strict=True))
    return torch_tensorrt.Input(**ends, dtype=dtype)


def record(compiled):
    return compiled.meta["trt_patches"]["self_check"]


def moved(compiled):
    return [call.split()[0] for each in record(compiled)["mended"] for call in each["nodes"]]


def mended(model, *args, **options):
    with pytest.warns(PatchWarning, match="an engine disagreed"):
        return compile_model(model, *args, **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + torch.sigmoid(self.linear(x))  # the gate


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_a_wrong_converter_is_mended_at_just_its_nodes(edits, frontend, capsys, recwarn):
    model = as_module(nn.Sequential(Block(), Block(), Block()))
    plant(edits, aten.sigmoid.default, lambda node: node.name in ("sigmoid", "sigmoid_2"))
    compiled = compile_model(model, (X,), frontend=frontend, pass_through_build_failures=False)
    torch.testing.assert_close(compiled(X), model(X), atol=1e-2, rtol=0)
    where = placement(compiled, lambda: compiled(X))
    assert sorted(call.split()[0] for call, _ in where.pytorch_nodes) == ["sigmoid", "sigmoid_2"]
    assert all("its engine was wrong" in reason for _, reason in where.pytorch_nodes)
    assert "self_check" in where.changed_by
    [told] = [str(w.message) for w in recwarn if w.category is PatchWarning]
    assert re.search(rf"{__file__}:\d+: .*# the gate", told)
    assert re.search(r"`sigmoid` at \[\d, \d\] is .*, expected", told)
    assert "self_check: build 1, operators 1 to" in capsys.readouterr().err


@pytest.mark.once
def test_the_script_shows_the_fault_and_only_then(edits):
    model = as_module(nn.Sequential(Block(), Block()))
    spoil_engines(edits, lambda m, i, out: dies(), has(aten.sigmoid.default, aten.add.Tensor))
    with pytest.warns(PatchWarning) as caught:
        compiled = compile_model(model, (X,), [{0: dim()}])
    script = record(compiled)["mended"][0]["script"]
    [told] = [str(w.message) for w in caught if w.category is PatchWarning]
    assert Path(told.split()[-1]).read_text() == script
    assert "trt_patches" not in script
    assert script.count("torch.ops.aten") == 2
    with trt_patches.disabled():
        with pytest.raises(AssertionError, match="execution context"):
            exec(script, {})
        edits.close()
        exec(script, {})


def test_a_dead_engine_is_mended(edits):
    def model(x):
        return (x.sin() + 1).relu().cos() * 2

    spoil_engines(edits, dies, has(aten.relu.default, aten.cos.default))
    compiled = mended(model, (X,))
    assert moved(compiled) == ["cos"]
    assert "Failed to create execution context" in record(compiled)["mended"][0]["problem"]
    torch.testing.assert_close(compiled(X), model(X))


def test_an_engine_that_is_wrong_only_in_some_calls_is_mended(edits, monkeypatch):
    def model(x):
        return (x.sin() + 1).relu().cos() * 2

    def races(engine, inputs, outputs):
        if next(vars(engine).setdefault("calls", itertools.count())) % 9 == 8:
            tree_leaves(outputs)[0][0] += 1

    monkeypatch.setattr("trt_patches.patches.engines.self_check.trial._REPEATING_SECONDS", 60)
    spoil_engines(edits, races, has(aten.relu.default, aten.cos.default))
    assert moved(mended(model, (X,))) == ["cos"]


def test_an_engine_that_reads_what_the_call_before_it_left_is_mended(edits, monkeypatch):
    def model(x):
        return (x.sin() + 1).relu().cos() * 2

    def reads_early(engine, inputs, outputs):
        row = tree_leaves(outputs)[0][0]
        stale, engine.left = vars(engine).get("left", row), row.clone()
        row.copy_(stale)

    monkeypatch.setattr("trt_patches.patches.engines.self_check.trial._REPEATING_SECONDS", 60)
    spoil_engines(edits, reads_early, has(aten.relu.default, aten.cos.default))
    assert moved(mended(model, (X,))) == ["cos"]


def test_an_engine_that_cannot_start_when_it_is_loaded_is_mended(edits):
    def convert(inner, module, *args, **kwargs):
        is_hit, engine = has(aten.cos.default)(module.graph), inner(module, *args, **kwargs)
        for name in [name for name in dir(module) if name.startswith("_frozen_param")]:
            delattr(module, name)  # as a real build has by now
        return dies() if is_hit else engine

    def model(x):
        return (x.sin() + torch.arange(8, device=x.device)).cos() * 2

    edits.intercept(upstream.hook("convert_module"), convert)
    with pytest.warns(PatchWarning, match=r"cos = .*execution context"):
        compiled = compile_model(model, (X,))
    torch.testing.assert_close(compiled(X), model(X))


@pytest.mark.once
def test_if_nothing_mends_it_the_partition_runs_in_pytorch(edits):
    model = as_module(nn.Sequential(*(nn.Softsign() for _ in range(4))))
    spoil_engines(edits, dies)
    compiled = mended(model, (X,))
    assert compiled.meta["trt_patches"]["engines"] == 0
    torch.testing.assert_close(compiled(X), model(X))


@pytest.mark.parametrize(
    ("frontend", "option"),
    [
        ("top", "pass_through_build_failures"),
        ("top", "require_full_compilation"),
        ("top", None),
        ("torch.compile", None),
    ],
)
def test_it_raises_instead_where_that_is_asked_for(edits, monkeypatch, frontend, option):
    monkeypatch.setenv("TRT_PATCHES_STRICT", "0" if option else "1")
    plant(edits, aten.sigmoid.default)
    options = {"pass_through_build_failures": False} | ({option: True} if option else {})
    with pytest.raises(Exception, match=r"(?s)disagrees with PyTorch.*sigmoid.*# the gate") as told:
        compile_model(Block(), (X,), frontend=frontend, **options)(X)
    assert told.type is VerificationError or frontend == "torch.compile"


@pytest.mark.parametrize("length", [1, 5, 17, 32])
def test_the_usual_size_both_ends_and_an_odd_size_are_tried(edits, length):
    spoil_engines(edits, lambda m, i, out: out + (len(i[0]) == length), has(aten.cos.default))
    model, spec = as_module(lambda x: x.cos() * 2), ranged((1, 8), (5, 8), (32, 8))
    with pytest.warns(PatchWarning, match=rf"wrong for float32\[{length}, 8\]"):
        compiled = torch_tensorrt.compile(model, inputs=[spec], **OPTIONS)
    x = rand(length, 8).to(DEVICE)
    torch.testing.assert_close(compiled(x), model(x))


def test_sizes_keep_to_the_guards_of_torch_compile(edits):
    def model(x):
        return x.reshape(-1, 4).cos() if len(x) % 4 == 0 else x

    lengths = []
    spoil_engines(edits, lambda m, inputs, out: lengths.append(len(inputs[0])))
    x = rand(12).to(DEVICE)
    compile_model(model, (x,), True, frontend="torch.compile")(x)
    assert len(set(lengths)) > 2
    assert all(n % 4 == 0 and n <= 24 for n in lengths)


def test_a_size_with_no_bound_keeps_to_the_engines_profile(edits):
    compiled = compile_model(torch.cos, (rand(3000, 2),), [{0: torch.export.Dim("n")}])
    assert (len(record(compiled)["checked"]), record(compiled)["skipped"]) == (4, {})


@pytest.mark.skipif(not upstream.at_least("2.15"), reason="earlier releases do not take them")
def test_a_complex_input_is_checked_too(edits):
    def model(x, z):
        return torch.view_as_real(z * z).sum(-1) + x.sigmoid()

    plant(edits, aten.sigmoid.default)
    assert moved(mended(model, (X, torch.complex(X, X + 1)))) == ["sigmoid"]


@pytest.mark.skipif(not upstream.at_least("2.15"), reason="engines have branches from then on")
def test_both_branches_are_tried_or_the_record_says_which_is_not(edits):
    def branches(limit):
        return lambda x: torch.cond(x.sum() > limit, torch.sin, torch.sigmoid, (x * 2,))

    [skipped] = record(compile_model(branches(1e9), (X.abs(),)))["skipped"]
    assert skipped == "cond where it is True"
    plant(edits, aten.sigmoid.default)
    compiled = mended(branches(0), (X.abs(),))
    torch.testing.assert_close(compiled(-X.abs()), (-2 * X.abs()).sigmoid())


def test_a_float8_spec(edits):
    spec = torch_tensorrt.Input((4, 8), dtype=torch.float8_e4m3fn)
    model = as_module(lambda x: x.float().cos() * 2)
    options = OPTIONS | {"torch_executed_ops": {"torch.ops.aten._to_copy.default"}}
    assert record(torch_tensorrt.compile(model, inputs=[spec], **options))["checked"]


@pytest.mark.gpu
def test_engines_that_are_loaded_late_are_mended_alike(edits):
    plant(edits, aten.sigmoid.default)
    assert moved(mended(Block(), (X,), lazy_engine_init=True)) == ["sigmoid"]


def test_a_size_that_does_not_fit_is_skipped_and_recorded(edits):
    def runs_out(module, inputs, outputs):
        if len(inputs[0]) == 64:
            raise torch.OutOfMemoryError("CUDA out of memory")

    spoil_engines(edits, runs_out)
    compiled = compile_model(torch.cos, (X,), [{0: dim()}])
    assert record(compiled)["skipped"] == {"largest": "it does not fit in memory"}
    assert [call.split()[0] for call in record(compiled)["checked"]] == [
        "example",
        "smallest",
        "odd",
    ]


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_the_users_example_is_used(edits, frontend, monkeypatch):
    monkeypatch.setattr("trt_patches.patches.engines.self_check.trial._REPEATS", 1)
    passed = []
    spoil_engines(edits, lambda m, inputs, out: passed.append(inputs[0].clone()))
    compile_model(torch.cos, (X,), frontend=frontend)(X)
    assert len(passed) == 2, "the check, and the call"
    assert torch.equal(passed[0], X)


def test_an_example_of_zeros_hides_nothing(edits):
    plant(edits, aten.sin.default)
    assert moved(mended(lambda x: x.sin() * 2, (torch.zeros(4, 8),))) == ["sin"]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(20, 8)

    def forward(self, ids, mask, places):
        return (self.words(ids) + self.places(places + 15)) * mask[..., None]


def test_data_for_specs_is_valid_and_can_show_a_fault(edits):
    passed = []
    spoil_engines(edits, lambda m, inputs, out: passed.append([t.clone() for t in inputs]))
    spec = ranged((1, 4), (3, 8), (4, 16), dtype=torch.int64)
    compiled = torch_tensorrt.compile(as_module(Encoder()), inputs=[spec] * 3, **OPTIONS)
    assert len(record(compiled)["checked"]) == 4
    for ids, places, mask in passed:
        assert 0 <= ids.min() < ids.max() < 50
        assert 0 <= places.min() <= places.max() < 5
        assert set(mask.flatten().tolist()) == {0, 1}
    assert len(passed[0][0].unique()) > 10


def test_made_up_floats_are_positive_where_they_must_be(edits):
    plant(edits, aten.sigmoid.default)
    model = as_module(lambda x: x.log().sum(1).sigmoid())
    with pytest.warns(PatchWarning, match="sigmoid"):
        torch_tensorrt.compile(model, inputs=[torch_tensorrt.Input((4, 64))], **OPTIONS)


@torch.library.custom_op("self_check::look_up", mutates_args=())
def look_up(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    assert rows.min() > 100, "this would be a read out of range"
    return table[rows - 101].clone()


look_up.register_fake(lambda table, rows: table.new_empty(len(rows), 8))


def test_a_custom_operator_gets_no_made_up_integers(edits):
    model = as_module(lambda table, rows: look_up(table, rows).cos())
    specs = [torch_tensorrt.Input((4, 8)), torch_tensorrt.Input((2,), dtype=torch.int64)]
    compiled = torch_tensorrt.compile(model, inputs=specs, **OPTIONS)
    assert "which integers are valid" in record(compiled)["skipped"]["usual"]
    compiled = compile_model(model, (X, torch.tensor([101, 103])))
    assert (len(record(compiled)["checked"]), record(compiled)["skipped"]) == (1, {})


@torch.library.custom_op("self_check::pair_up", mutates_args=())
def pair_up(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.stack([keys, values]).sum(0)


pair_up.register_fake(lambda keys, values: torch.empty_like(keys))


def test_sizes_that_a_kernel_needs_equal_are_tried_together(edits):
    lengths = []
    spoil_engines(edits, lambda m, inputs, out: lengths.append(len(inputs[0])))
    ranges = [{0: dim("keys", 2, 40)}, {0: dim("values", 3, 64)}]
    compiled = compile_model(lambda k, v: pair_up(k, v).cos(), (X, X + 1), ranges)
    assert record(compiled)["skipped"] == {}
    assert (min(lengths), max(lengths)) == (3, 40)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(8))

    def forward(self, x):
        self.total += x[0].sigmoid()
        x.mul_(2)
        return x + torch.rand(8, device=x.device)


def test_writes_are_compared_and_everything_is_left_as_it_was(edits):
    plant(edits, aten.sigmoid.default)
    model, x = as_module(Stateful()), X.clone()
    program = torch.export.export(model, (x,))
    with torch.random.fork_rng(), during(unchecked="to compare"):
        torch_tensorrt.dynamo.compile(program, inputs=[x], **OPTIONS)  # stock draws examples
        next_numbers = torch.rand(4), torch.rand(4, device=DEVICE)
    with pytest.warns(PatchWarning, match="sigmoid"):
        compiled = torch_tensorrt.dynamo.compile(program, inputs=[x], **OPTIONS)
    assert torch.equal(x, X)
    assert (model.total == 1).all()
    torch.testing.assert_close((torch.rand(4), torch.rand(4, device=DEVICE)), next_numbers)
    compiled(x)
    torch.testing.assert_close((x, compiled.total), (X * 2, 1 + X[0].sigmoid()))


def test_an_engine_that_writes_to_its_input_is_wrong(edits):
    def scribbles(module, inputs, outputs):
        inputs[0].add_(1)

    spoil_engines(edits, scribbles, has(aten.cos.default))
    x = X.clone()
    compiled = mended(lambda x: x.sin().cos(), (x,))
    assert "wrote to its input" in record(compiled)["mended"][0]["problem"]
    assert torch.equal(x, X)


@pytest.mark.skipif(not upstream.has("will_alias"), reason="no engine updates a cache")
@pytest.mark.parametrize("is_lost", [False, True])
def test_a_cache_that_the_engine_updates_is_compared(edits, is_lost):
    def model(cache, new):
        cache[:, :, 2:3] = new
        return cache.sum(2)

    def loses_it(module, inputs, outputs):
        if is_lost and module.aliased_io:
            next(t for t in inputs if t.shape[2] == 8).zero_()

    spoil_engines(edits, loses_it)
    sample = rand(1, 2, 8, 16), rand(1, 2, 1, 16)
    compiled = (mended if is_lost else compile_model)(model, sample)
    assert is_lost or any(getattr(m, "aliased_io", None) for m in compiled.modules())
    ours, theirs = on_device(sample), on_device(sample)
    torch.testing.assert_close((compiled(*ours), ours), (model(*theirs), theirs))


def test_each_engine_gets_pytorchs_activations(edits):
    """The second engine is right, though all that the first one gives it is wrong."""
    plant(edits, aten.sigmoid.default)
    assert moved(mended(lambda x: x.sigmoid().logcumsumexp(0).cos() * 2, (X,))) == ["sigmoid"]


def routed(x, weight):
    scores, experts = (x @ weight.T).softmax(-1).topk(2)
    return (weight[experts] * scores[..., None]).sum(1), experts


HONEST = {
    "routing": (routed, [rand(512, 16).half(), rand(64, 16).half() / 8]),
    "exact ties": (lambda x: x.topk(3).indices, [rand(64, 8).round()]),
    "a threshold": (lambda x: torch.where(x.sin() * 3 > 1, x, -5), [rand(4096, 8).half()]),
    "random numbers": (lambda x: x + torch.rand(8, device=x.device), [X]),
    "overflow": (lambda x: (x * 200).square() - (x * 300).square(), [rand(64, 8).half()]),
    "a mask's fill": (lambda x: x.masked_fill(x > 0, -torch.inf).log_softmax(0), [X]),
    "a sum that cancels": (lambda x: (x.sin() * 3).mean(), [rand(4096).bfloat16()]),
    "writes to one place": (
        lambda x, i: x.index_put((i,), x.flip(0) * 2),
        [X, torch.tensor([0, 1, 1, 0])],
    ),
    "a norm of one element": (lambda x: F.layer_norm(x[:, :1] * 3, [1]), [X.half()]),
}


@pytest.mark.once
@pytest.mark.parametrize("name", HONEST)
def test_no_false_alarm(edits, name):
    assert record(compile_model(*HONEST[name]))["checked"]


def test_it_is_skipped_where_the_engines_cannot_run():
    options = {"strip_engine_weights": True, "immutable_weights": False} if GPU else {}
    compiled = compile_model(torch.cos, (X,), **options)
    reason = "the engines have no weights yet" if GPU else "there is no GPU"
    assert record(compiled) == {"checked": [], "skipped": {"all": reason}, "mended": []}


@pytest.mark.gpu
@pytest.mark.skipif(not upstream.at_least("2.15"), reason="the option is newer")
def test_it_is_skipped_for_another_gpu():
    other = (8, 6) if torch.cuda.get_device_capability() == (8, 9) else (8, 9)
    compiled = compile_model(torch.cos, (X,), target_compute_capabilities=[other])
    assert record(compiled)["skipped"] == {"all": "the engines are built for another machine"}


class Depthwise(nn.Module):
    def __init__(self):
        super().__init__()
        windows = (nn.Conv2d(24, 24, n, padding=n // 2, groups=24) for n in (5, 7, 5, 7))
        self.layers = nn.ModuleList(windows)

    def forward(self, x):
        return [layer((x + n / 4).tanh()) for n, layer in enumerate(self.layers)]


@pytest.mark.gpu
@pytest.mark.skipif(not (upstream.is_rtx() and upstream.at_least("2.13")), reason="needs RTX 1.6")
@pytest.mark.parametrize(
    "patch", ["gated_bias", "double_reads", "convolution", "own_residual", "rejoins"]
)
def test_a_miscompile_is_mended_with_its_own_patch_off(patch):
    """That is how it goes on a stack whose faults no patch knows."""
    batches = [(rand(n, 24, 12, 12),) for n in (3, 1, 2, 4)]
    grouped = Case("groups", Depthwise(), batches, ({0: dim("b", 1, 4)},))
    trt_patches.apply(skip=patch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for case in [grouped] if patch == "convolution" else cases_of(patch):
            options = case.options | {"pass_through_build_failures": False}
            verdict = judge(replace(case, options=options, may_fall_back=True), engines_run=True)
            assert verdict.verdict == "ok", verdict
    assert any("an engine disagreed" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.skipif(upstream.does("kernels for one row kept apart"), reason="no such fault")
def test_a_fault_of_the_specialized_kernels_alone_is_mended():
    trt_patches.apply(skip="single_rows")
    model, samples = nn.Linear(256, 256).to(DEVICE), [rand(n, 256).to(DEVICE) for n in (8, 1, 5)]
    with pytest.warns(PatchWarning, match="with specialized kernels"):
        compiled = compile_model(model, (samples[0],), ({0: dim("batch", 1, 9)},))
    for x in samples:
        torch.testing.assert_close(compiled(x), model(x))


def test_the_reference_takes_a_group_norm_with_other_strides_than_were_traced():
    x = rand(2, 4, 6, 6)
    graph = make_fx(lambda x: F.group_norm(x, 2))(x)
    torch.testing.assert_close(Replay(graph).results([x.mT])[0], F.group_norm(x.mT, 2))
