"""apply, revert, status and the import."""

import json
import multiprocessing
import textwrap
import threading

import pytest
import torch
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
from trt_patches.network import Tensor
from trt_patches.patching.catalog import NAMES
from trt_patches.patching.edits import Edits
from trt_patches.upstream import names

CUMSUM = torch.ops.aten.cumsum.default


def states():
    return {patch.name: patch.state for patch in trt_patches.status()}


def upstream_state():
    hooks = [upstream.hook(name) for name in names._PLACES if upstream.has(name)]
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
        assert patch.state == ("applied" if upstream.release() in patch.releases else "skipped"), (
            patch
        )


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
        assert trt_patches.status()[0].state == "applied" and snapshot() != before
        trt_patches.revert()
        assert snapshot() == before
    """)


def test_applying_twice_changes_nothing():
    before = upstream_state()
    trt_patches.apply()
    assert upstream_state() == before


def test_only_and_skip():
    trt_patches.apply(only=["cumsum", "Slice"], skip="slice")
    assert state.active() == ["cumsum"]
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
        assert not state.active()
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


@pytest.fixture
def _moved_hook(monkeypatch):
    """write_back needs this one after it has made several other changes."""
    trt_patches.revert()
    monkeypatch.setitem(names._PLACES, "cuda_graph_module", "runtime:gone")
    monkeypatch.setattr(state, "_warned", set())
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
    assert state.active() == ["cumsum"]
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
    assert not state._failed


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
    monkeypatch.setattr(Tensor, "scan", lambda x, dim: x + x.cast(torch.int32).window(0, 0, 2))
    with pytest.raises(
        trt_patches.ConversionError,
        match=r"aten.cumsum.default\(float32\[3, 4\], 1\). TensorRT says: \w+.*torch_executed_ops",
    ):
        compile_model(lambda x: x.cumsum(1), (rand(3, 4),))


def test_a_failed_build_names_the_node_and_tensorrts_message():
    def model(x):
        return x.relu()[:, -1:] * 2

    trt_patches.apply(skip="slice")
    with pytest.raises(
        trt_patches.ConversionError,
        match=r"(?s)could not build the engine: \w+.*aten.slice.Tensor\(float32",
    ):
        compile_model(
            model,
            (rand(2, 7, 4),),
            [{0: torch.export.Dim("b", max=8), 1: torch.export.Dim("n", min=2, max=9)}],
        )


def cache_key(function):
    keys = []

    def record(inner, module, inputs, settings, **options):
        keys.append(upstream.hook("cache_key")(module, inputs, settings))
        return inner(module, inputs, settings, **options)

    with Edits() as edits:
        edits.intercept(upstream.hook("convert_module"), record)
        compile_model(function, (rand(3, 3),))
    return keys[0]


def test_the_engine_cache_key(monkeypatch):
    keys = [cache_key(lambda x: x.softmax(0)), cache_key(lambda x: x.softmax(1))]
    assert cache_key(lambda x: x.softmax(0)) == keys[0]
    monkeypatch.setattr(trt_patches.version, "__version__", "99")
    keys.append(cache_key(lambda x: x.softmax(0)))
    trt_patches.apply(skip="slice")
    keys.append(cache_key(lambda x: x.softmax(0)))
    assert len(set(keys)) == 4


def test_the_stock_cache_key_ignores_the_converters():
    trt_patches.apply(only="slice")
    key = cache_key(lambda x: x[1:] * 2)
    trt_patches.revert()
    assert cache_key(lambda x: x[1:] * 2) == key


def test_weights_keep_their_names_between_builds():
    def constants():
        check(torch.nn.LayerNorm(8), [(rand(2, 8),)])
        return [layer.name for layer in seen.of_kind("CONSTANT")]

    first = constants()
    assert first == constants()
    assert [name.rpartition("_")[2] for name in first] == ["weight", "bias"]


@pytest.mark.once
def test_status_command():
    found = json.loads(
        python("-m", "trt_patches", "status", "--json", TRT_PATCHES_DISABLE="slice").stdout
    )
    assert found["environment"]["torch_tensorrt"] == torch_tensorrt.__version__
    assert {p["name"]: p["state"] for p in found["patches"]} == states() | {"slice": "skipped"}
