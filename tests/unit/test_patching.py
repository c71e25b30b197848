"""apply, revert, status and the import."""

import dataclasses
import json
import multiprocessing
import textwrap
import threading

import pytest
import torch
from support.blocks import Block
from support.harness import (
    DEVICE,
    check,
    compile_model,
    python,
    rand,
    seen,
    torch_tensorrt,
    upstream,
)

import trt_patches
from trt_patches import state
from trt_patches.conversion.register import register
from trt_patches.fx.families import overloads
from trt_patches.network import scan
from trt_patches.patching import catalog, installed
from trt_patches.patching.catalog import NAMES
from trt_patches.patching.edits import Edits
from trt_patches.upstream import names

HOOKS = [upstream.hook(name) for name in names._PLACES if upstream.has(name)]
CUMSUM = torch.ops.aten.cumsum.default


def states():
    return {patch.name: patch.state for patch in trt_patches.status()}


def upstream_state():
    hooks = list(HOOKS)
    hooks += vars(upstream.hook("interpreter")).values()
    functions = [
        (f.__code__, dict(f.__kwdefaults__ or {}), dict(vars(f)))
        for f in hooks
        if hasattr(f, "__code__")
    ]
    return functions, {
        target: list(entries) for target, entries in upstream.hook("converters").items()
    }


def run(code, **variables):
    return python("-c", textwrap.dedent(code), **variables)


def test_every_patch_of_this_release_is_applied():
    for patch in trt_patches.status():
        needed = upstream.release() in patch.releases
        needed = needed and not getattr(catalog.load(patch.name), "not_needed", bool)()
        assert patch.state == ("applied" if needed else "skipped"), patch


@pytest.mark.once
def test_the_import_alone_is_light():
    code = """
        import sys, time
        start = time.process_time()
        import trt_patches
        print(time.process_time() - start)
        assert not {"torch", "tensorrt", "torch_tensorrt", "numpy"} & set(sys.modules)
        assert {patch.state for patch in trt_patches.status()} == {"waiting"}
    """
    assert min(float(run(code).stdout) for _ in range(3)) < 0.1


def test_importing_last_works_and_revert_restores_upstream_exactly():
    run("""
        import torch
        if not torch.cuda.is_available():
            torch.cuda.get_device_capability = lambda device=None: (8, 9)
            torch.cuda.current_device = lambda: 0
        import inspect, sys, torch_tensorrt
        table = torch_tensorrt.dynamo.conversion._ConverterRegistry.DYNAMO_ATEN_CONVERTERS

        modules = [m for name, m in sys.modules.items() if name.startswith("torch_tensorrt.")]
        owners = modules + [c for m in modules for c in vars(m).values() if inspect.isclass(c)]
        def snapshot():
            functions = [f for o in owners for f in vars(o).values() if inspect.isfunction(f)]
            converters = {target: list(map(id, entries)) for target, entries in table.items()}
            return [(f, f.__code__, f.__kwdefaults__, dict(vars(f))) for f in functions], converters

        before = snapshot()
        import trt_patches
        assert "applied" in {patch.state for patch in trt_patches.status()} and snapshot() != before
        trt_patches.revert()
        assert snapshot() == before
    """)


def test_applying_twice_changes_nothing():
    before = upstream_state()
    trt_patches.apply()
    assert upstream_state() == before


def test_only_and_skip():
    trt_patches.apply(only=["cumsum", "Slice"], skip="slice")
    assert installed.active() == ["cumsum"]
    check(lambda x: x.cumsum(0)[1:], [(rand(4),)], ours="cumsum")
    assert "slice" not in seen.converted


@pytest.mark.once
def test_an_unknown_name_lists_the_known_ones_and_changes_nothing():
    before = states()
    with pytest.raises(ValueError, match=f"did you mean 'cumsum'.*{', '.join(NAMES)}"):
        trt_patches.apply(only=["slice", "cumsun"])
    assert states() == before


@pytest.mark.once
def test_the_environment_variable(monkeypatch):
    monkeypatch.setenv("TRT_PATCHES_DISABLE", "cumsum, layer-norm")
    trt_patches.apply()
    assert [p.name for p in trt_patches.status() if "TRT_PATCHES_DISABLE" in p.reason] == [
        "cumsum",
        "layer_norm",
    ]
    monkeypatch.undo()


@pytest.mark.once
def test_disabled_nests_and_survives_an_exception():
    before = states()
    with trt_patches.disabled():
        with pytest.raises(KeyError), trt_patches.disabled():
            raise KeyError
        assert not installed.active()
    assert states() == before


def test_a_users_converter_wins_and_survives():
    registry = torch_tensorrt.dynamo.conversion._ConverterRegistry
    table = upstream.hook("converters")

    @registry.dynamo_tensorrt_converter(CUMSUM, priority=registry.ConverterPriority.HIGH)
    def negate(ctx, target, args, kwargs, name):
        import tensorrt as trt

        return ctx.net.add_unary(args[0], trt.UnaryOperation.NEG).get_output(0)

    try:
        trt_patches.revert()
        trt_patches.apply()
        x = torch.ones(2, device=DEVICE)
        assert compile_model(lambda x: x.cumsum(0), (x,))(x).tolist() == [-1, -1]
    finally:
        table[CUMSUM] = [
            entry for entry in table[CUMSUM] if entry.converter_implementation is not negate
        ]


@pytest.mark.parametrize("target", ["add.Tensor", "native_layer_norm.default"])
def test_no_form_for_speed_passes_over_the_users_converter(target, monkeypatch):
    def model(x, layer):
        image = (x[:, :64] + layer(x)).view(1, 2, 2, 16)
        return torch.nn.functional.layer_norm(image, [16]).permute(0, 3, 1, 2)

    def convert(*args):
        calls.append(args)
        return before.converter_implementation(*args)

    [op], table, calls = overloads(target), upstream.hook("converters"), []
    before = table[op][0]
    entry = dataclasses.replace(
        before, converter_implementation=convert, capability_validator=lambda *_: True
    )
    monkeypatch.setitem(table, op, [entry, *table[op]])
    compile_model(Block(model, torch.nn.Linear(2048, 64)).half(), [torch.randn(1, 2048).half()])
    assert len(calls) == 1


@pytest.fixture
def _moved_hook(monkeypatch):
    """write_back needs this one after it has made several other changes."""
    trt_patches.revert()
    monkeypatch.setitem(names._PLACES, "export_without_tracing", "runtime:gone")
    monkeypatch.setattr(installed, "_reported", set())
    yield
    monkeypatch.undo()
    trt_patches.apply()


@pytest.mark.once
@pytest.mark.usefixtures("_moved_hook")
def test_a_moved_hook_warns_once_and_leaves_nothing_half_applied():
    before = upstream_state()
    with pytest.warns(
        trt_patches.PatchWarning, match=r"write_back is not applied.*runtime\.gone has moved"
    ):
        trt_patches.apply(only="write_back")
    trt_patches.revert()  # the refusal of models that write is all that it leaves
    assert "write_back" not in installed.applied
    assert upstream_state() == before
    trt_patches.apply()  # a second warning would be an error here
    assert (states()["write_back"], states()["cumsum"]) == ("failed", "applied")


@pytest.mark.once
@pytest.mark.usefixtures("_moved_hook")
def test_strict_mode_raises_and_applies_nothing(monkeypatch):
    monkeypatch.setenv("TRT_PATCHES_STRICT", "1")
    before = upstream_state()
    with pytest.raises(trt_patches.PatchError, match="write_back"):
        trt_patches.apply()
    assert upstream_state() == before


@pytest.mark.once
def test_an_unknown_release_warns_and_gets_the_newest_patches(monkeypatch):
    trt_patches.revert()
    monkeypatch.setattr(state, "_release", "2.99")
    with pytest.warns(trt_patches.PatchWarning, match="2.99 is not a tested release"):
        trt_patches.apply(only="cumsum gather")
    assert installed.active() == ["cumsum"]
    monkeypatch.undo()


@pytest.mark.once
def test_concurrent_calls():
    trt_patches.revert()
    before = upstream_state()

    def churn():
        for _ in range(5):
            trt_patches.apply()
            with trt_patches.disabled():
                trt_patches.apply(only="cumsum")
            trt_patches.revert()

    threads = [threading.Thread(target=churn) for _ in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert upstream_state() == before
    assert not installed.failed


def convert_in_a_worker():
    check(lambda x: x.cumsum(0), [(rand(4),)])
    return seen.converted


@pytest.mark.once
def test_a_spawned_worker_is_patched():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(convert_in_a_worker) == {"cumsum"}


def test_torch_compile_never_hands_back_a_graph_of_the_other_state():
    x = rand(4).to(DEVICE)
    compiled = compile_model(lambda x: x[1:] * 2, (x,), frontend="torch.compile")

    def converted():
        seen.clear()
        compiled(x)
        return bool(seen.layers), "slice" in seen.converted

    assert converted() == (True, True)
    assert converted() == (False, False)
    with trt_patches.disabled():
        assert converted() == (True, False)
    assert converted() == (True, True)


def test_a_failed_conversion_names_the_node_and_tensorrts_message(monkeypatch):
    monkeypatch.setattr(scan, "scan", lambda x, dim: x + x.cast(torch.int32).window(0, 0, 2))
    with pytest.raises(
        trt_patches.ConversionError,
        match=r"aten.cumsum.default\(float32\[3, 4\], 1\). TensorRT says: \w+.*torch_executed_ops",
    ):
        compile_model(lambda x: x.cumsum(1), (rand(3, 4),), pass_through_build_failures=True)


@pytest.mark.once
def test_status_command():
    found = json.loads(
        python("-m", "trt_patches", "status", "--json", TRT_PATCHES_DISABLE="slice").stdout
    )
    assert found["environment"]["torch_tensorrt"] == torch_tensorrt.__version__
    theirs = {p["name"]: p["state"] for p in found["patches"]}
    # The harness turns these on, whatever the GPU is.
    forced = "cache_reads", "dynamic_products", "few_rows", "norm_rows", "single_rows", "stem"
    by_the_gpu = {name: theirs[name] for name in forced}
    assert theirs == states() | {"slice": "skipped"} | by_the_gpu


@pytest.mark.parametrize("name", NAMES)
def test_an_applied_patch_has_changed_something(name):
    trt_patches.apply(only=name)
    assert states()[name] != "applied" or installed.applied[name]._exit_callbacks


def test_a_patch_that_this_tensorrt_has_no_use_for_is_skipped():
    [patch] = [patch for patch in trt_patches.status() if patch.name == "half_division"]
    assert (patch.state == "skipped") == upstream.tensorrt_at_least("11.2")
    assert (patch.state == "skipped") == ("divide right" in patch.reason)


@pytest.mark.skipif(not upstream.at_least("2.13"), reason="the hook came with 2.13")
def test_a_hook_that_this_release_should_have_is_missed(monkeypatch):
    trt_patches.revert()
    with monkeypatch.context() as changed:
        changed.setitem(names._PLACES, "rewrite_negative_bounds", "runtime:gone")
        changed.setenv("TRT_PATCHES_STRICT", "1")
        with pytest.raises(trt_patches.PatchError, match=r"slice is not applied.*has moved"):
            trt_patches.apply()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("target", [CUMSUM, torch.ops.aten.lgamma.default], ids=str)
def test_two_patches_on_one_operator_undo_exactly(target, order):
    trt_patches.revert()
    before, both = upstream_state(), [Edits(), Edits()]
    for edits in both:
        register(edits, target, lambda call, x, *rest: x, takes=lambda node: True)
    both[order[0]].close()
    x = rand(3).to(DEVICE)
    assert torch.equal(
        compile_model(lambda x: target(x, 0) if target is CUMSUM else target(x), (x,))(x), x
    )
    both[order[1]].close()
    assert upstream_state() == before


def test_the_log(caplog):
    with caplog.at_level("DEBUG", "trt_patches"):
        trt_patches.apply(only="cumsum")
        with trt_patches.disabled():
            pass
        check(lambda x: x.cumsum(0), [(torch.ones(3).double(),)], pytorch=["cumsum"])
    said = [(r.levelname, r.getMessage()) for r in caplog.records if r.name == "trt_patches"]
    assert said == [
        ("INFO", f"applied to Torch-TensorRT {upstream.release()}: cumsum"),
        (
            "DEBUG",
            "cumsum = aten.cumsum.default(float64[3], 0) runs in PyTorch: "
            "an engine cannot hold torch.float64",
        ),
    ]


def test_a_branch_of_nvidias_may_lack_what_its_number_suggests(monkeypatch):
    monkeypatch.setitem(names._PLACES, "lift_buffers", "dynamo.lowering.gone:lift")
    monkeypatch.setattr(torch_tensorrt, "__version__", "2.14.0a0+nv26.07")
    assert not upstream.has("lift_buffers")
    assert state._has_the_faults_of("2.14") == {"2.13", "2.14"}
    monkeypatch.setattr(torch_tensorrt, "__version__", "2.14.0")
    with pytest.raises(LookupError):
        upstream.has("lift_buffers")


@pytest.mark.parametrize("frontend", ["top", "torch.compile"])
@pytest.mark.usefixtures("_moved_hook")
def test_no_write_is_lost_where_its_patch_cannot_go_in(monkeypatch, frontend):
    def writes(x):
        return x.add_(1) * 2

    with pytest.warns(trt_patches.PatchWarning, match="write_back is not applied"):
        trt_patches.apply()
    x = torch.zeros(4, device=DEVICE)
    check(lambda x: x * 2, [(x,)], frontend=frontend)
    if frontend == "top":
        with pytest.raises(trt_patches.PatchError, match="the write would be lost"):
            compile_model(writes, (x,), frontend=frontend)
    else:
        with pytest.warns(trt_patches.PatchWarning, match="runs in PyTorch"):
            compile_model(writes, (x,), frontend=frontend)(x)
        assert (x == 1).all()
    monkeypatch.undo()
    trt_patches.apply()
    check(writes, [(x,)], frontend=frontend)
