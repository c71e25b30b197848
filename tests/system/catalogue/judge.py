"""Compiles a model of the catalogues at the default settings, and compares it with float32.

Beside the verdicts of the acceptance cases there are `mended` (right, after the self-check),
`net` (right, after a failed build), `split` (right, with its ranges in several parts),
`unexportable`, and `skipped` where the model does not run in eager as it is built here.
"""

import copy
import warnings

import torch
from support.harness import DEVICE, GPU, TARGET, torch_tensorrt
from torch.utils._pytree import tree_leaves

import trt_patches
from trt_patches.errors import one_line
from trt_patches.pipeline.outline import dynamic_engines, outline
from trt_patches.upstream import specialization

from ..acceptance import zoo
from ..acceptance.judge import left_in_pytorch
from .models import builders


def _error(got, exact):
    """Relative, in the row at the third quartile: a near tie in a router may change a few rows."""
    got, exact = tree_leaves(got)[0], tree_leaves(exact)[0]
    if got.shape != exact.shape or not got.isfinite().all():
        return float("inf")
    rows = (got.float() - exact).flatten(0, -2).square().mean(-1).sqrt()
    return (rows.quantile(0.75) / exact.square().mean().sqrt()).item()


def _with_references(fresh, samples, dtype):
    """The model in its type, its samples, their exact results and eager's own error."""
    samples = [tuple(x.to(DEVICE) for x in sample) for sample in samples]
    for redraws in (True, False):  # a deep network can be chaotic with redrawn weights
        wide = copy.deepcopy(fresh).eval()
        if redraws:
            zoo.redraw(wide)
        zoo.fit_batch_norms(wide.to(DEVICE).requires_grad_(False), samples[0])
        model, given = zoo.cast(wide, samples, dtype)
        wide, widened = zoo.cast(model, given, zoo.F32)
        exact, probe = [wide(*sample) for sample in widened], copy.deepcopy(model)
        for weight in probe.parameters() if dtype == zoo.F32 else ():
            weight.copy_(weight.half())  # with the digits of TF32, which engines use by default
        own = max(_error(probe(*sample), want) for sample, want in zip(given, exact, strict=True))
        if own < 0.05:
            return model, given, exact, max(own, 1e-3 if dtype == zoo.F32 else 2e-4)
    raise ValueError("eager itself is off by over 5%")


def prepared(name):
    """The result of `_with_references` for the smallest form of the model that runs in eager."""
    torch.manual_seed(0)
    errors = []
    for build in builders(name):
        try:
            return _with_references(*build())
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _spec(usual, least, most):
    if least.shape == most.shape:
        return torch_tensorrt.Input(usual.shape, dtype=usual.dtype)
    shapes = {"min_shape": least.shape, "opt_shape": usual.shape, "max_shape": most.shape}
    return torch_tensorrt.Input(**shapes, dtype=usual.dtype)


def judge(name, verifies=False):
    """The verdict and its detail. An error is raised."""
    try:
        model, samples, exact, own = prepared(name)
    except Exception as error:
        return "skipped", one_line(error)

    def worst(run, count=None):
        return max(_error(run(*x), want) for x, want in zip(samples[:count], exact, strict=False))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            specs = list(map(_spec, *samples))
            compiled = torch_tensorrt.compile(copy.deepcopy(model), inputs=specs, **TARGET)
        except Exception as error:
            if "cannot export this model" not in str(error):
                raise
            return "unexportable", one_line(error)
    error = worst(compiled)
    if engines := GPU and [e for part in compiled.modules() for e in dynamic_engines(part)]:
        with specialization.kernels(engines, specialization.SPECIALIZED):
            error = max(error, worst(compiled, 2))
    if error > (limit := max(10 * own, 0.02)):
        traced = (torch.export.export(model, x).module()(*x) for x in samples)
        if max(map(_error, traced, exact)) > limit:
            return "unexportable", "the exported program differs from eager"
        return "wrong", f"off by {error:.3g}, and eager by {own:.3g}"
    if verifies and not (report := trt_patches.verify(model, compiled, samples)):
        return "alarm", report.problems[0]
    if mended := [str(w.message) for w in caught if "an engine disagreed" in str(w.message)]:
        return "mended", mended[0]
    if netted := [str(w.message) for w in caught if "after a failure" in str(w.message)]:
        return "net", netted[0]
    left, parts = left_in_pytorch([compiled]), compiled.meta["trt_patches"].get("parts", ())
    detail = f"engines: {outline([compiled]).engines}; {', '.join(left)}"
    if len(parts) > 1:
        return "split", f"{detail}; {[part['sizes'] for part in parts]}"
    return "fallback" if left else "ok", detail
