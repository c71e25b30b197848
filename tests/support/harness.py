"""One way to compile for every test. A GPU runs the engine; otherwise the evaluator stands in."""

import contextlib
import copy
import importlib
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import trt_patches
from trt_patches import upstream
from trt_patches.diagnose.placement import placement
from trt_patches.patching.case import Function
from trt_patches.patching.edits import Edits
from trt_patches.upstream import offline
from trt_patches.upstream.compiled import why_it_cannot_run

ROOT = Path(__file__).parents[2]
GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
_edits = Edits(rank=1)
if not GPU:
    _edits.set(upstream, "is_rtx_on_hopper", lambda: True)  # so that `cache_reads` is tested
    offline.answer_device_queries(_edits)
torch_tensorrt = importlib.import_module("torch_tensorrt")  # it provides the name `tensorrt`
evaluator = importlib.import_module("support.evaluator")
interpreter = importlib.import_module("trt_patches.upstream.interpreter")
if not GPU:
    offline.instead_of_running(_edits, evaluator.Evaluator)
torch.backends.cudnn.allow_tf32 = False

RELEASE = upstream.release()
TARGET = {} if GPU else offline.options()
OPTIONS = {"min_block_size": 1, "disable_tf32": True} | TARGET
FRONTENDS = ("dynamo", "top", "torch.compile")


@dataclass
class Layer:
    kind: str
    name: str
    inputs: list
    output: torch.dtype


@dataclass
class Seen:
    """What the compiles of one test did."""

    converted: set = field(default_factory=set)  # by us
    layers: list = field(default_factory=list)
    settings: list = field(default_factory=list)

    def clear(self):
        self.__init__()

    def of_kind(self, *kinds):
        return [layer for layer in self.layers if layer.kind in kinds]


seen = Seen()


def _converted(inner, function, node, *args):
    seen.converted.add(str(node.target).removeprefix("aten.").partition(".")[0])
    return inner(function, node, *args)


def _defined(inner, owner):
    inner(owner)
    seen.settings.append(owner.compilation_settings)
    pickle.dumps(owner.compilation_settings)  # as loading an engine does
    for layer in (x for x in evaluator.layers_of(owner.ctx.net) if x.num_outputs):
        tensors = [*map(layer.get_input, range(layer.num_inputs)), layer.get_output(0)]
        *inputs, output = [evaluator.FROM_TRT.get(t.dtype) for t in tensors if t is not None]
        seen.layers.append(Layer(evaluator.kind_of(layer), layer.name, inputs, output))


_edits.intercept(importlib.import_module("trt_patches.conversion.register")._convert, _converted)
_edits.intercept(upstream.hook("interpreter")._construct_trt_network_def, _defined)


@contextlib.contextmanager
def self_checking():
    """With no GPU, `self_check` is skipped. Inside this, it checks the evaluator instead."""
    with Edits() as edits:
        if not GPU:
            edits.intercept(why_it_cannot_run, lambda inner, settings: None)
        yield


def dim(name="n", low=2, high=64):
    return torch.export.Dim(name, min=low, max=high)


def loose(low=2, high=64):
    """For a model whose guards export cannot prove over a named range."""
    return torch.export.Dim.DYNAMIC(min=low, max=high)


def rand(*shape, dtype=torch.float32):
    if dtype == torch.bool:
        return torch.rand(shape) > 0.5
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    limit = min(torch.iinfo(dtype).max, 2**40)
    return torch.randint(max(torch.iinfo(dtype).min, -limit), limit, shape, dtype=dtype)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def on_device(sample):
    return tree_map_only(torch.Tensor, lambda t: t.to(DEVICE, copy=True), tuple(sample))


def as_module(model):
    model = model if isinstance(model, torch.nn.Module) else Function(model)
    return copy.deepcopy(model).to(DEVICE).eval()


def export(model, inputs, dynamic=None):
    dynamic = (tuple(dynamic),) if dynamic and isinstance(model, Function) else dynamic
    return torch.export.export(model, inputs, dynamic_shapes=dynamic)


def compile_model(model, sample, dynamic=None, frontend="dynamo", **options):
    model, inputs, options = as_module(model), on_device(sample), OPTIONS | options
    if frontend == "torch.compile":
        torch._dynamo.reset()
        options = {"pass_through_build_failures": True} | options
        return torch.compile(
            model, backend="torch_tensorrt", options=options, dynamic=bool(dynamic)
        )
    if frontend == "top":
        program = (
            export(model, inputs, dynamic) if isinstance(model, Function) or dynamic else model
        )
        return torch_tensorrt.compile(program, inputs=list(inputs), **options)
    return torch_tensorrt.dynamo.compile(
        export(model, inputs, dynamic), inputs=list(inputs), **options
    )


def assert_close(got, want, exact, atol=None):
    """Integers are equal. Floats are within 3 times eager's own error against float64.

    Eager's error counts as at least one rounding of the largest value, which luck can undercut.
    """
    for g, w, e in zip(*map(tree_leaves, (got, want, exact)), strict=True):
        if not isinstance(w, torch.Tensor):
            assert g == w
        elif not w.is_floating_point() or not w.isfinite().any():
            torch.testing.assert_close(g, w, rtol=0, atol=0, equal_nan=True)
        else:
            assert (g.dtype, g.shape) == (w.dtype, w.shape)
            finite, e = w.isfinite(), e.double()
            torch.testing.assert_close(g[~finite], w[~finite], equal_nan=True)
            rounding = torch.finfo(w.dtype).eps / 2 * e[finite].abs().max()
            own = max((w.double() - e)[finite].abs().max(), rounding)
            error = (g.double() - e)[finite].abs().max()
            limit = 3 * own if atol is None else atol
            assert error <= limit, f"the error is {error:.3g}; eager's is {own:.3g}"


def check(
    model, samples, dynamic=None, *, ours=(), pytorch=(), frontend="dynamo", atol=None, **options
):
    """Compiles with the first sample, and compares outputs and inputs after each call.

    `ours` names operators that our converters must have converted. `pytorch` names those that
    run in PyTorch: all of them and no other. Only generated programs may pass None instead.
    """
    seen.clear()
    eager, reference = as_module(model), as_module(model).double()
    with interpreter.logged_errors(any_thread=True) as errors:
        compiled = compile_model(model, samples[0], dynamic, frontend, **options)
        for sample in samples:
            mine, theirs = on_device(sample), on_device(sample)
            wide = tree_map_only(
                torch.Tensor,
                lambda t: t.double() if t.is_floating_point() else t,
                on_device(sample),
            )
            assert_close(
                (compiled(*mine), mine), (eager(*theirs), theirs), (reference(*wide), wide), atol
            )
    assert not errors, errors
    assert set(ours.split() if isinstance(ours, str) else ours) <= seen.converted
    if pytorch is not None:
        where = placement(compiled, lambda: compiled(*on_device(samples[0])))
        left = {op.removeprefix("aten.").partition(".")[0] for op in where.pytorch_ops}
        assert left == set(pytorch), left
    return compiled


def in_pytorch(module):
    """For each part of a compiled module, the number of its nodes that run in PyTorch."""
    return [len(part.meta["trt_patches"]["pytorch_nodes"]) for part in module.parts]


def python(*args, ok=True, **variables):
    """Runs a fresh interpreter."""
    path = os.pathsep.join(
        [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    env = os.environ | {"PYTHONPATH": path} | variables
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, env=env
    )
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def is_applied(name):
    return any(p.name == name and p.state == "applied" for p in trt_patches.status())


def if_patched(name):
    """For `ours`, where later releases need no patch."""
    return name if is_applied(name) else ""
