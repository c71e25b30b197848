"""Faults that leave the network right, and show only when its engine runs."""

import contextlib

import pytest
import torch
from support.harness import DEVICE, check, compile_model, is_applied, loose, rand, upstream
from torch.testing._internal.two_tensor import TwoTensor

import trt_patches
from trt_patches.patches.engines import launches
from trt_patches.patches.engines.launches import marks
from trt_patches.upstream import pytorch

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


@pytest.mark.gpu
@pytest.mark.skipif(not CPP, reason="needs the C++ runtime")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bool, torch.int64], ids=str)
def test_a_refused_launch_raises_in_the_cpp_runtime(monkeypatch, dtype):
    def model(x):
        return x[2:2], (x + 1).to(dtype)

    if not is_applied("launches"):
        pytest.skip("this release raises by itself")
    monkeypatch.setattr(launches, "_may_be_empty", lambda node: False)
    trt_patches.revert()
    trt_patches.apply(skip="self_check")
    compiled = compile_model(model, (rand(6, 4),))
    for _ in range(4):
        with pytest.raises(RuntimeError, match="could not launch"):
            compiled(rand(6, 4).to(DEVICE))


@contextlib.contextmanager
def operator(kernel):
    """One that is registered as the C++ runtime's is."""
    with torch.library._scoped_library("tensorrt", "FRAGMENT") as library:
        library.define("allocate(Tensor x) -> Tensor[]")
        library.impl("allocate", kernel, "CompositeExplicitAutograd")
        yield torch.ops.tensorrt.allocate


@pytest.mark.parametrize("count", [1, 3, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bool, torch.int64], ids=str)
def test_only_an_output_that_nothing_wrote_keeps_its_mark(dtype, count):
    def allocate(x):
        written, unwritten = torch.empty(x.shape).to(dtype), torch.empty(x.shape).to(dtype)
        return [written.copy_(x), torch.empty(x.shape).copy_(x).double(), x[:0] * 2, unwritten]

    with operator(allocate) as run, pytorch.on_this_thread(marker := marks.Marker()):
        outputs = run(torch.ones(count, 1, dtype=dtype))
    assert marker.is_left_in(outputs)
    assert not marker.is_left_in(outputs[:-1])
    assert all(x.eq(1).all() for x in outputs[:-1])


def test_the_kernel_gets_no_wrapper_of_a_tensor():
    given = []
    x = TwoTensor(torch.ones(2), torch.ones(2))
    with (
        operator(lambda x: given.append(type(x)) or [torch.empty(2)]) as run,
        pytorch.on_this_thread(marks.Marker()),
    ):
        run(x)
    assert given == [torch.Tensor] * 2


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
