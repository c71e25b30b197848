"""PyTorch's OpInfo samples, for every operator that inference uses.

A row is an operator, a dtype, and static or dynamic shapes. Several of its samples share one
engine. That engine then also gets extreme values, if any value is valid for the operator.
"""

import functools
import gc
import math
import random
import re

import torch
from support.attention import as_on_a_gpu
from support.harness import DEVICE, GPU, OPTIONS, torch_tensorrt
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from trt_patches.errors import one_line
from trt_patches.fx.marks import DECLINED

from .acceptance.judge import as_module, export, left_in_pytorch

# Random, uninitialized, sparse or complex results, training, and linear algebra.
LEFT_OUT = re.compile(
    r"^(_|linalg|fft|special|masked\.|signal|sparse|jiterator|torch\.ops|new_empty|empty|rand)"
    r"|^(resize|to_sparse|normal|lu|qr|c(double|float|half))|_loss|dropout|rrelu|fractional"
    r"|bernoulli|multinomial|log_normal|partial_views|uniform|cauchy|exponential|geometric"
    r"|cholesky|svd|pca|geqrf|ormqr|pinverse|solve|polygamma|complex|polar|stft"
)
DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")
OPERATORS = {
    name: op
    for op in op_db
    if not LEFT_OUT.search(name := f"{op.name}.{op.variant_test_name}".rstrip("."))
}
SAMPLES = 6
# On a GPU, float32 allows for TF32.
RELATIVE = {torch.bfloat16: 4e-2, torch.float16: 1e-2, torch.float32: 1e-2 if GPU else 2e-5}
# Their results at extremes are open, for the reason beside each.
NO_EXTREME_FLOATS = re.compile(
    r"^(sin|cos|tan|sinc|fmod|remainder|floor_divide|div\..*)$"  # how a large value is reduced
    r"|prelu|interpolate.*linear|upsample_bilinear"  # whether a weight of 0 is multiplied
    r"|(var|std)_mean"  # PyTorch's running mean makes NaN of an infinity
    r"|[cp]dist"  # PyTorch's own devices disagree
    r"|attention"  # a score in the thousands turns one rounding into another winner
)
# PyTorch refuses them in the first operand, hangs on them, or leaves a choice among them open.
NO_EXTREMES = re.compile(
    r"embedding|one_hot|bincount|histc|unravel_index|nuc|binary_cross_entropy$"
    r"|matrix_exp|^(arg|search)?sort|topk|max_unpool"
)
gc.freeze()  # each compile collects garbage, and would walk all of the above


def rows():
    return [
        f"{name} {dtype} {shapes}"
        for shapes in ("static", "dynamic")
        for dtype in DTYPES
        for name, op in OPERATORS.items()
        if all(op.supports_dtype(getattr(torch, dtype), device) for device in {"cuda", DEVICE})
    ]


def _usable(op, sample):
    """The sample as a function of its tensors, or None where no engine could take it."""
    if sample.kwargs.get("dropout_p") or (op.name.endswith("attention_forward") and sample.args[9]):
        return None
    leaves, spec = tree_flatten((sample.input, tuple(sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], spec)
        return op(first, *args, **kwargs)

    inputs = [leaves[i].contiguous().clone() for i in places]
    if op.name in ("topk", "sort", "argsort"):  # the order of equal values is open
        inputs[0] = torch.randperm(inputs[0].numel()).view(inputs[0].shape).to(inputs[0])
        if inputs[0].unique().numel() < inputs[0].numel():
            return None
    results = tree_leaves(call(*(t.clone() for t in inputs)))
    tensors = inputs + results
    plain = all(torch.is_tensor(t) and t.device.type == DEVICE and t.numel() for t in tensors)
    if not (inputs and results and plain):
        return None
    if any(t.is_complex() or t.dtype == torch.float64 for t in tensors):
        return None
    return call, inputs, sample.summary()


def _extreme(op, tensor, share):
    """The tensor with about that share of its values replaced."""
    if tensor.dtype == torch.bool:
        return tensor.clone()
    if tensor.is_floating_point():
        if NO_EXTREME_FLOATS.search(op.full_name):
            return tensor.clone()
        pool = [math.nan, math.inf, -math.inf, 0.0, 1.0, -1.0, 100.0, -100.0]
    else:
        info = torch.iinfo(tensor.dtype)
        pool = [info.max, info.max - 2, info.max // 3, 2**24 + 1, 50_000, 3, info.min + 1, -50_001]
        pool = [n for n in pool if info.min <= n <= info.max and n]
    picked = torch.tensor(pool, dtype=tensor.dtype)[torch.randint(len(pool), tensor.shape)]
    return tensor.where(torch.rand(tensor.shape).to(DEVICE) >= share, picked.to(DEVICE))


def _differs(want, got, coarsest):
    for w, g in zip(tree_leaves(want), tree_leaves(got), strict=True):
        if (w.shape, w.dtype) != (g.shape, g.dtype):
            return f"{g.dtype}{list(g.shape)}, expected {w.dtype}{list(w.shape)}"
        same = w == g
        if w.is_floating_point():
            rms = w.nan_to_num(0, 0, 0).double().square().mean().sqrt().item()
            relative = max(RELATIVE.get(dtype, 0) for dtype in (w.dtype, coarsest))
            limit = min(relative * rms, 10) + 1e-5
            same = torch.isclose(g.double(), w.double(), relative, limit, equal_nan=True)
        if not same.all():
            ours, theirs = g[~same][0].item(), w[~same][0].item()
            return f"{int((~same).sum())} of {w.numel()} differ: {ours}, expected {theirs}"
    return None


def _is_nearer_the_truth(model, inputs, number, got, wider):
    """Some of eager's kernels round at each step in half precision, where an engine does not.

    On the CPU, its remainder is also NaN if the quotient overflows float32.
    """
    half = inputs[0].dtype
    if half not in (torch.float16, torch.bfloat16):
        return False
    wide = model(*(t.to(wider) if t.dtype == half else t.clone() for t in inputs))[number]
    pairs = zip(tree_leaves(wide), tree_leaves(got), strict=True)
    rounded = [w.to(half) if (w.dtype, g.dtype) == (wider, half) else w for w, g in pairs]
    return not _differs(rounded, got, half)


def _why_in_pytorch(compiled):
    graphs = (m.graph for m in compiled.modules() if isinstance(m, torch.fx.GraphModule))
    reasons = {str(n.target): n.meta.get(DECLINED) for graph in graphs for n in graph.nodes}
    left = left_in_pytorch([compiled])
    if left == ["everything"]:
        left = sorted(name for name in reasons if re.match(r"(aten|prims)\.(?!sym_|_assert)", name))
        left = left or ["nothing to compute"]
    left = [op for op in left if not op.startswith("<")] or left  # arithmetic on sizes
    return "; ".join(op + (f": {reasons[op]}" if reasons.get(op) else "") for op in left)


def _together(op, samples, shapes):
    def model(*tensors):
        rest = iter(tensors)
        return [call(*(next(rest) for _ in inputs)) for call, inputs, _ in samples]

    def clones(tensors):
        return tuple(t.clone() for t in tensors)

    ordinary = [t for _, inputs, _ in samples for t in inputs]
    auto = torch.export.Dim.AUTO
    dynamic = tuple(
        {d: auto(max=max(64, 2 * n)) for d, n in enumerate(t.shape) if n > 1} for t in ordinary
    )
    try:
        module = as_module(model, len(ordinary))
        program = export(module, clones(ordinary), dynamic if shapes == "dynamic" else None)
    except Exception as error:
        return "unexportable", type(error).__name__
    rounds = {"": ordinary}
    if isinstance(op, (UnaryUfuncInfo, BinaryUfuncInfo, ReductionOpInfo)):
        rounds["at extremes, "] = [_extreme(op, t, 0.5) for t in ordinary]
    elif not NO_EXTREMES.search(op.full_name):  # the others can be indices, sizes or weights
        rounds["at extremes, "] = [
            t for _, (x, *rest), _ in samples for t in (_extreme(op, x, 0.15), *rest)
        ]
    try:
        compiled = torch_tensorrt.dynamo.compile(program, list(clones(ordinary)), **OPTIONS)
        results = {label: compiled(*clones(inputs)) for label, inputs in rounds.items()}
    except Exception as error:
        try:
            program.run_decompositions({})
        except Exception:
            return "unexportable", type(error).__name__
        return "error", f"{one_line(error)[:400]} @ {samples[0][2][:300]}"
    for label, inputs in rounds.items():
        wanted = model(*clones(inputs))
        for number, (want, got) in enumerate(zip(wanted, results[label], strict=True)):
            found = _differs(want, got, ordinary[0].dtype)
            nearer = functools.partial(_is_nearer_the_truth, model, inputs, number, got)
            if found and not (nearer(torch.float32) or nearer(torch.float64)):
                return "wrong", f"{label}{found} @ {samples[number][2][:300]}"
    left = _why_in_pytorch(compiled)
    return "fallback" if left else "ok", left


def judge(row, seed=0):
    name, dtype, shapes = row.split()
    op = OPERATORS[name]
    torch.manual_seed(seed)
    samples = list(op.sample_inputs(DEVICE, getattr(torch, dtype)))
    random.Random(seed).shuffle(samples)
    usable = filter(None, map(functools.partial(_usable, op), samples[: 3 * SAMPLES]))
    if not (samples := list(usable)[:SAMPLES]):
        return "unexportable", "no usable sample"
    with as_on_a_gpu():
        return _together(op, samples, shapes)
