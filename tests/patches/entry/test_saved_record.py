"""The record in a saved program, what a loaded module gets from it, and its two commands."""

import io
import json
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support.harness import DEVICE, GPU, OPTIONS, ROOT, as_module, rand, torch_tensorrt, upstream
from support.saving import load, reloaded, save
from torch import nn
from torch.testing import assert_close

import trt_patches
from trt_patches import __main__
from trt_patches.archive import record as stored
from trt_patches.upstream import kernel_caches

pytestmark = pytest.mark.skipif(
    not upstream.hook("features").torch_tensorrt_runtime, reason="needs the C++ runtime"
)
STORED = ROOT / "tests/data/format_1.pt2"  # `Step`, saved with no engine so that it loads anywhere


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, ids, last):
        x = self.embed(ids)
        self.total += x.sum(0)
        last[0] = x[-1]
        return {"sums": x.cumsum(0) + self.total}


def compiled_step(model=None, **options):
    ids = torch_tensorrt.Input(min_shape=(1,), opt_shape=(4,), max_shape=(8,), dtype=torch.int64)
    inputs = [ids, torch.zeros(2, 4, device=DEVICE)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trt_patches.patches.entry.saving._has_a_gpu", lambda: True)
        return torch_tensorrt.compile(
            model or as_module(Step()), inputs=inputs, **OPTIONS | options
        )


def call(length):
    return torch.randint(9, (length,), device=DEVICE), rand(2, 4).to(DEVICE)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    compiled = compiled_step()
    compiled(*call(3))  # the samples must not depend on the state at the time of saving
    save(compiled, path := tmp_path_factory.mktemp("saved") / "step.pt2")
    return path


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["trt_patches", *map(str, words)])
    if not GPU:
        monkeypatch.setattr("trt_patches.archive.commands._require_a_gpu", lambda *args: None)
    try:
        return __main__.main()
    except SystemExit as stop:
        return stop.code


def rewritten(path, new, change):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(new, "w") as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    return new


def with_record(path, new, **changes):
    def change(name, data):
        return json.dumps(json.loads(data) | changes) if name.endswith(stored.ENTRY) else data

    return rewritten(path, new, change)


def test_making_the_samples_leaves_the_model_as_it_was():
    model = as_module(Step())
    compiled = compiled_step(model)
    assert len(compiled.meta["trt_patches_samples"]) == 2
    assert not model.total.any()
    assert not compiled.total.any()


def test_a_loaded_module_has_the_record_and_the_checks(path):
    loaded, (ids, last) = load(path), call(3)
    assert "write_back" in loaded.meta["trt_patches"]["changed_by"]
    with pytest.raises(ValueError, match="axis 0 must be from 1 to 8"):
        loaded(*call(9))
    with pytest.raises(ValueError, match="float16"):
        loaded(ids, last.half())
    loaded.total = last[1]
    with pytest.raises(ValueError, match="shares memory"):
        loaded(ids, last)


def test_a_loaded_module_verifies_and_saves_again():
    model = as_module(Step())
    loaded = reloaded(compiled_step(model))
    report = trt_patches.verify(model, loaded, [call(1), call(8)])
    assert report
    assert report.engines == 1
    again, inputs = reloaded(loaded), call(5)
    assert_close(again(*inputs), model(*inputs))


def test_status_and_verify(path, monkeypatch, capsys):
    assert command(monkeypatch, "status", path) == 0
    assert f"input: ids: torch.int64 of shape [1..8] on {DEVICE}" in capsys.readouterr().out
    assert command(monkeypatch, "verify", path, "--json") == 0
    assert [row["problems"] for row in json.loads(capsys.readouterr().out)] == [[], []]


def test_verify_fails_for_other_answers(path, tmp_path, monkeypatch, capsys):
    save(compiled_step(), tmp_path / "other.pt2")
    samples = stored.read(tmp_path / "other.pt2")["samples"]
    assert (
        command(monkeypatch, "verify", with_record(path, tmp_path / "a.pt2", samples=samples)) == 1
    )
    assert "result 0 is off by" in capsys.readouterr().out


@pytest.mark.parametrize("loader", [torch.export.load, torch_tensorrt.load])
def test_a_file_that_is_cut_short(path, tmp_path, loader):
    (cut := tmp_path / "cut.pt2").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(trt_patches.PatchError, match="cut short"):
        loader(str(cut))


def test_the_commands_explain_bad_files(path, tmp_path, monkeypatch, capsys):
    data = bytearray(path.read_bytes())
    data[data.index(b"graph_module")] ^= 1
    (tmp_path / "damaged.pt2").write_bytes(data)
    (tmp_path / "text.pt2").write_text("no archive")
    with_record(path, tmp_path / "newer.pt2", format=2)
    for name, cause in {
        "damaged": "does not match its checksum",
        "text": "has no record",
        "missing": "No such file",
        "newer": "upgrade it",
    }.items():
        assert command(monkeypatch, "verify", tmp_path / f"{name}.pt2") == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("loader", [torch.export.load, torch_tensorrt.load])
def test_an_engine_that_does_not_load_is_explained_by_where_it_was_saved(path, tmp_path, loader):
    elsewhere = stored.read(path)["environment"] | {"gpu": "NVIDIA T4", "tensorrt": "8.6"}
    moved = with_record(path, tmp_path / "moved.pt2", environment=elsewhere)
    broken = rewritten(moved, tmp_path / "b.pt2", lambda n, x: x[:9] if "custom_obj" in n else x)
    with pytest.raises(trt_patches.PatchError, match=r"GPU NVIDIA T4.*TensorRT 8\.6"):
        loader(str(broken))


def test_a_file_of_format_1_still_opens(monkeypatch, capsys):
    assert command(monkeypatch, "status", STORED, "--json") == 0
    assert json.loads(capsys.readouterr().out)["state"] == ["total"]
    assert command(monkeypatch, "verify", STORED) == 0


def test_a_program_with_no_record_loads_as_it_is():
    x = torch.ones(2)
    torch.export.save(torch.export.export(nn.ReLU(), (x,)), file := io.BytesIO())
    file.seek(0)
    assert "trt_patches" not in torch.export.load(file).module().meta


@pytest.mark.gpu
def test_threads_call_a_loaded_module_which_replays_graphs():
    model = as_module(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)))
    spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(9, 8))
    loaded = reloaded(torch_tensorrt.compile(model, inputs=[spec], **OPTIONS))

    def serve(rows):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            for _ in range(200):
                x = torch.randn(rows, 8, device="cuda")
                assert_close(loaded(x), model(x), atol=1e-2, rtol=0)

    serve(4)
    assert [kind.replays > 100 for kind in loaded._compiled_call_impl._captured] == [True]
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(serve, (4, 4, 1, 9)))) == 4


def test_the_modules_of_one_program_share_their_engine_modules(path):
    program = torch.export.load(path)
    assert program.module()._run_on_acc_0 is program.module()._run_on_acc_0


def test_a_random_model_gets_no_samples():
    class Noisy(Step):
        def forward(self, ids, last):
            with torch.autocast(DEVICE, enabled=False):  # export makes a subgraph of this
                return self.embed(ids).sin() + torch.randn_like(last[0])

    assert "draws random numbers" in compiled_step(as_module(Noisy())).meta["trt_patches_samples"]


def test_runtime_settings_reach_an_engine_with_their_kernels():
    if (settings := kernel_caches.settings_with("none", b"")) is None:
        pytest.skip("this release has no runtime settings")
    calls = []
    engine = SimpleNamespace(update_runtime_settings=lambda *args: calls.append(args))
    kernel_caches.send_settings(engine, settings)
    [(_, _, cache)] = calls
    assert cache is not None
    assert kernel_caches.kernels_of(SimpleNamespace(runtime_settings=settings)) == ("none", b"")
