"""Faults that leave the network right, and show only when its engine runs."""

import pytest
import torch
from support.harness import DEVICE, check, compile_model, is_applied, loose, rand, upstream

import trt_patches
from trt_patches.patches.engines import launches

CPP = upstream.hook("features").torch_tensorrt_runtime


def with_an_empty_output(x):
    return x[2:2], x + 1


@pytest.mark.gpu
@pytest.mark.skipif(CPP, reason="the C++ runtime gets no such output")
def test_an_empty_output_beside_another():
    sample = (rand(6, 4).to(DEVICE),)
    compiled = check(with_an_empty_output, [sample])
    with trt_patches.disabled():
        report = trt_patches.verify(with_an_empty_output, compiled, [(rand(6, 4).to(DEVICE),)])
    assert report.ok == (not is_applied("launches"))


@pytest.mark.gpu
@pytest.mark.skipif(CPP, reason="the C++ runtime gets no such output")
def test_a_refused_launch_raises(monkeypatch):
    if not is_applied("launches"):
        pytest.skip("this release raises by itself")
    compiled = compile_model(with_an_empty_output, (rand(6, 4),))
    monkeypatch.setattr(launches, "_somewhere", lambda device: torch.empty(0))
    with pytest.raises(RuntimeError, match="could not launch"):
        compiled(rand(6, 4).to(DEVICE))


def test_the_cpp_runtime_gets_no_empty_output(monkeypatch):
    if not is_applied("launches"):
        pytest.skip("this release binds empty outputs")
    monkeypatch.setattr(upstream, "runs_in_cpp", lambda settings: True)
    check(lambda x: (x[2:2] * 2, x + 1), [(rand(6, 4),)], pytorch=["slice", "mul"])
    with pytest.raises(trt_patches.ConversionError, match="can be empty"):
        compile_model(with_an_empty_output, (rand(6, 4),), require_full_compilation=True)


def test_nothing_moves_where_nothing_can_be_empty(monkeypatch):
    monkeypatch.setattr(upstream, "runs_in_cpp", lambda settings: True)
    for length in (torch.export.Dim("n", max=64), torch.export.Dim.DYNAMIC):
        check(lambda x: (x * 2, x.sum(0)), [(rand(6, 4),)], [{0: length}])
    check(lambda x: (x[x.shape[0] // 2 :], x + 1), [(rand(n, 4),) for n in (9, 6)], [{0: loose(6)}])
