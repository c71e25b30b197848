"""Compiles a program at default settings, and compares it with a run in float64.

It is wrong if its error is over ten times that of its peers: eager, float64 with inputs and weights
moved by one rounding, and float16 where TF32 applies. This shares no code with `self_check`.
"""

import re
import sys
import types
import warnings

import torch
from support import plans
from support.harness import DEVICE, GPU, TARGET, torch_tensorrt
from torch.utils._pytree import tree_leaves

from trt_patches.pipeline.outline import dynamic_engines, operator_name, outline
from trt_patches.upstream import specialization

from .generator import Program

LIMIT = 10


def load(source):
    program = sys.modules["program"] = types.ModuleType("program")
    exec(source, vars(program))
    return program


def observe(model, samples, device, convert=lambda x: x):
    """For each call, the outputs, inputs and buffers after it. Buffers carry over."""
    seen = []
    for sample in samples:
        given = [(convert(x) if x.is_floating_point() else x).to(device, copy=True) for x in sample]
        named = {f"output {i}": x for i, x in enumerate(tree_leaves(model(*given)))}
        named |= {f"input {i}": x for i, x in enumerate(given)}
        named |= {f"buffer {name}": x for name, x in model.named_buffers()}
        seen.append({name: x.to("cpu", copy=True) for name, x in named.items()})
    return seen


def references(program, samples, tf32):
    """For each call and tensor: eager's value, the exact one, and the error to be expected."""
    unit = 2**-11 if tf32 else max(torch.finfo(program.DTYPE).eps / 2, 1e-5)

    def build(dtype, device):
        model = program.Model(dtype, torch.promote_types(dtype, torch.float32))
        return model.to(program.DTYPE).to(device, dtype)

    def in_type(dtype):
        return observe(build(dtype, DEVICE), samples, DEVICE, lambda x: x.to(dtype))

    def shake(x):
        return x.double() * (1 + unit * torch.randn(x.shape))

    exact = observe(build(torch.float64, "cpu"), samples, "cpu", torch.Tensor.double)
    peers = [in_type(dtype) for dtype in [program.DTYPE] + [torch.float16] * tf32]
    peers.append(observe(build(torch.float64, "cpu")._apply(shake), samples, "cpu", shake))
    for i, call in enumerate(exact):
        for name, want in call.items():
            want = want.double()
            errors = [(peer[i][name].double() - want).abs().max().item() for peer in peers]
            assert sum(errors) < torch.inf, "eager is not finite"
            call[name] = peers[0][i][name], want, max(*errors, unit * want.abs().max(), 1e-9)
    return exact


def problem_in(seen, expected):
    """A buffer may be renamed, but its state shows in the next outputs."""
    for i, (call, wanted) in enumerate(zip(seen, expected, strict=True)):
        for name, (eager, exact, own) in wanted.items():
            got = call.get(name)
            if got is None and name.startswith("buffer"):
                continue
            if got is None or (got.shape, got.dtype) != (eager.shape, eager.dtype):
                return f"call {i}, {name} has another shape or type"
            error = (got.double() - exact).abs().max()
            if not error <= LIMIT * own:
                return f"call {i}, {name} is off by {error:.3g}, and its peers by {own:.3g}"
    return None


def compile_program(program, samples):
    model, options = (
        program.Model().to(DEVICE, program.DTYPE).eval(),
        {"min_block_size": 1} | TARGET,
    )
    ends = list(zip(*samples[:3], strict=True))
    specs = [
        torch_tensorrt.Input(x.shape, dtype=x.dtype)
        if a.shape == z.shape
        else torch_tensorrt.Input(
            min_shape=a.shape, opt_shape=x.shape, max_shape=z.shape, dtype=x.dtype
        )
        for x, a, z in ends
    ]
    return torch_tensorrt.compile(model, inputs=specs, **options)


def judge(seed):
    """The verdict and its detail. An error is raised.

    Beside those of the acceptance cases there are `mended` (by `self_check`), `net` (by
    `safety_net`), `split` where the ranges have several parts, and `skipped` where eager overflows.
    """
    source = Program(int(seed)).source()
    program = load(source)
    is_dynamic = len(set(program.SIZES)) > 1
    kind = f"{str(program.DTYPE).removeprefix('torch.')} {'dynamic' if is_dynamic else 'static'}"
    products = re.search(r"linear\(|conv|einsum| @ |attention", source)
    samples = [program.inputs(*size) for size in program.SIZES * (1 + is_dynamic)]
    try:
        expected = references(program, samples, bool(GPU and products and "float32" in kind))
    except Exception as error:
        return "skipped", repr(error)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = compile_program(program, samples)
    seen = observe(compiled, samples[:3], DEVICE)
    engines = [engine for part in compiled.modules() for engine in dynamic_engines(part)]
    with specialization.kernels(engines, specialization.SPECIALIZED):
        seen += observe(compiled, samples[3:], DEVICE)
    if problem := problem_in(seen, expected):
        return "wrong", f"{kind}: {problem}"
    for sign in plans.SIGNS:
        if sign(compiled):
            return "wrong", f"{kind}: TensorRT's program {sign.__name__.replace('_', ' ')}"
    records = [vars(part).get("meta", {}).get("trt_patches", {}) for part in compiled.modules()]
    if mended := [each for r in records for each in r.get("self_check", {}).get("mended", ())]:
        found = [f"{each['nodes']} {each['problem']}\n{each['script']}" for each in mended]
        return "mended", f"{kind}: {' '.join(found)}"
    if netted := [str(w.message) for w in caught if "after a failure" in str(w.message)]:
        return "net", f"{kind}: {netted[0]}"
    if len(parts := records[0].get("parts", ())) > 1:
        return "split", f"{kind}: {parts}"
    left = sorted(set(map(operator_name, outline([compiled]).pytorch_nodes)))
    return "fallback" if left else "ok", f"{kind}: {', '.join(left)}"
