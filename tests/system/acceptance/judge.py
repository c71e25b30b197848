"""Compiles a case and compares it with eager PyTorch.

The verdicts are ok, fallback (right, but PyTorch runs more than the case states), wrong (silently)
and error.
On request, a right model that `verify` fails is an alarm.
"""

import copy
import importlib
import re
from contextlib import nullcontext

import torch
from support import plans
from support.attention import as_on_a_gpu
from support.harness import DEVICE, OPTIONS, on_device, torch_tensorrt, upstream
from torch.utils._pytree import tree_leaves, tree_map_only

import trt_patches
from trt_patches.fx.marks import CARRIES_A_SIZE
from trt_patches.patching.edits import Edits
from trt_patches.pipeline.outline import outline

from .kit import CASES, IN_PYTORCH, Wrong

FILES = ("mission", "ops", "reports", "models", "reports_operators", "service", "zoo", "zoo_more")
TOLERANCE = {
    "torch.float16": 4e-3,
    "torch.bfloat16": 2e-2,
    "torch.float32": 1e-4,
    "torch.float64": 1e-4,
}
# May stay outside an engine: size checks, and writing a result back into the caller's tensor.
BOOKKEEPING = re.compile(
    r"getitem|(copy|index_put)_\.|assert|sym_size|sym_constrain|_guards|built-in function"
)


def as_module(model, arity):
    if isinstance(model, torch.nn.Module):
        return model
    names = ", ".join(f"a{i}" for i in range(arity))
    forward = eval(f"lambda self, {names}: model({names})", {"model": model})
    return type("Function", (torch.nn.Module,), {"forward": forward})()


def export(model, inputs, dynamic):
    """Plainly if PyTorch allows it: it refuses a size guard that it cannot prove."""
    try:
        return torch.export.export(model, inputs, dynamic_shapes=dynamic)
    except torch._dynamo.exc.UserError:
        return torch.export.export(
            model, inputs, dynamic_shapes=dynamic, prefer_deferred_runtime_asserts_over_guards=True
        )


def with_range(example, dims):
    if not dims:
        return example
    low, high = (
        [getattr(dims[i], end) if i in dims else n for i, n in enumerate(example.shape)]
        for end in ("min", "max")
    )
    ends = {"min_shape": low, "opt_shape": example.shape, "max_shape": high}
    return torch_tensorrt.Input(**ends, dtype=example.dtype)


def compile_case(spec, model, inputs, top):
    options = OPTIONS | spec.options
    if spec.frontend == "jit":
        torch._dynamo.reset()
        options["pass_through_build_failures"] = True
        return torch.compile(
            model, backend="torch_tensorrt", options=options, dynamic=bool(spec.dynamic)
        )
    if spec.frontend == "traced":
        model, options = torch.jit.trace(model, copy.deepcopy(inputs)), {"ir": "dynamo", **options}
    if spec.frontend in ("top", "traced"):
        if "input_signature" not in options:
            options["inputs"] = list(inputs)
        return torch_tensorrt.compile(model, **options)
    if top:
        ranges = spec.dynamic or [None] * len(inputs)
        return torch_tensorrt.compile(model, inputs=[*map(with_range, inputs, ranges)], **options)
    program = export(model, inputs, spec.dynamic)
    return torch_tensorrt.dynamo.compile(program, inputs=list(inputs), **options)


def left_in_pytorch(graphs):
    if not any("_run_on_acc" in name for graph in graphs for name, _ in graph.named_modules()):
        return ["everything"]
    ops = {
        str(node.target)
        for graph in graphs
        for name, part in graph.named_modules()
        if isinstance(part, torch.fx.GraphModule) and "_run_on_acc" not in name
        for node in part.graph.nodes
        if node.op == "call_function" and CARRIES_A_SIZE not in node.meta
    }
    return sorted(op for op in ops if not BOOKKEEPING.search(op))


def difference(want, got, atol):
    want, got = ([t for t in tree_leaves(side) if torch.is_tensor(t)] for side in (want, got))
    if len(want) != len(got):
        return f"{len(got)} tensors, expected {len(want)}"
    for w, g in zip(want, got, strict=True):
        if (w.shape, w.dtype) != (g.shape, g.dtype):
            return f"{g.dtype}{list(g.shape)}, expected {w.dtype}{list(w.shape)}"
        if not w.is_floating_point():
            if not torch.equal(w, g.to(w.device)):
                return f"{int((w != g.to(w.device)).sum())} of {w.numel()} values differ"
        elif w.numel():
            scale = max(1.0, w.nan_to_num(0, 0, 0).abs().max().item())
            limit = TOLERANCE[str(w.dtype)] * scale if atol is None else atol
            w, g = w.double(), g.to(w.device).double()
            if not torch.allclose(g, w, rtol=0, atol=limit, equal_nan=True):
                return f"max error {(g - w).abs().max().item():.4g} > {limit:.3g}"
    return None


def expect(got, want, atol=None):
    if found := difference(want, got, atol):
        raise Wrong(found)


def _placement(name, graphs):
    left = left_in_pytorch(graphs)
    names = {re.sub(r"^\w+\.(\w+).*", r"\1", op) for op in left}
    detail = f"engines: {outline(graphs).engines}; {', '.join(left)}"
    return "fallback" if names - IN_PYTORCH[name] else "ok", detail


def _judge(name, graphs, verifies, top):
    torch.manual_seed(0)
    spec = CASES[name]()
    if spec is None:  # it made its own calls, and checked them with `expect`
        return _placement(name, graphs)
    eager = as_module(spec.model, len(spec.samples[0])).to(DEVICE).eval()
    with torch.no_grad():
        compiled = compile_case(spec, copy.deepcopy(eager), on_device(spec.samples[0]), top)
        for number, sample in enumerate(spec.samples):
            ours, theirs = on_device(sample), on_device(sample)
            want, got = eager(*theirs), compiled(*ours)
            if spec.options.get(
                "enable_autocast"
            ):  # may return half precision, as torch.autocast does
                want, got = tree_map_only(
                    torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, (want, got)
                )
            for what, pair in (("output", (want, got)), ("input after the call", (theirs, ours))):
                if found := difference(*pair, spec.atol):
                    return "wrong", f"sample {number} {what}: {found}"
        samples = [on_device(sample) for sample in spec.samples]
        if verifies and not (report := trt_patches.verify(eager, compiled, samples)):
            return "alarm", report.problems[0]
    for sign in plans.SIGNS:
        if any(map(sign, graphs)):
            return "wrong", f"TensorRT's program {sign.__name__.replace('_', ' ')}"
    return _placement(name, graphs)


def names(*files):
    for file in FILES:
        importlib.import_module(f".{file}", __package__)
    return [
        n for n, make in CASES.items() if make.__module__.rpartition(".")[2] in (files or FILES)
    ]


def judge(name, verifies=False, exported=False):
    """The verdict and its detail. An error is raised.

    The zoo goes through `torch_tensorrt.compile` with ranges, unless it is to be `exported`.
    """
    graphs = []

    def record(inner, *args, **kwargs):
        graphs.append(inner(*args, **kwargs))
        return graphs[-1]

    names()
    # From 2.12, export keeps attention whole on any device.
    whole = name.startswith("zoo_") and upstream.at_least("2.12")
    with Edits() as edits, nullcontext() if whole else as_on_a_gpu():
        edits.intercept(upstream.hook("compile_module"), record, outermost=True)
        try:
            return _judge(name, graphs, verifies, name.startswith("zoo_") and not exported)
        except Wrong as error:
            return "wrong", str(error)
