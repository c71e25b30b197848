"""Whether a program is also right at a size that its trace has ruled out."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.upstream.pytorch import expression_of, tree_leaves

from .exporter import Axis, Exporter

_REFUSALS = RuntimeError, ValueError, AssertionError, IndexError  # of sizes that a model rejects


def agrees(exporter: Exporter, program: ExportedProgram, sizes: Mapping[Axis, int]) -> bool:
    """For what PyTorch assumed of a size, which decides broadcasting and strides.

    The program is compared with a trace at those very sizes, which runs the same kernels.
    """
    examples = exporter.examples(sizes)
    try:
        want = _effects(exporter.export({}, sizes), examples)
    except Exception as error:
        return type(error) in _REFUSALS  # then no answer is the right one
    try:
        got = _effects(program, examples)
    except _REFUSALS:
        return False
    return len(got) == len(want) and all(map(is_close, got, want))


def is_refused(exporter: Exporter, sizes: Mapping[Axis, int]) -> bool:
    """Whether the model itself raises at those sizes, and not only its export over a range."""
    try:
        exporter.export({}, sizes)
    except Exception as error:
        return type(error) in _REFUSALS
    return False


def _effects(program: ExportedProgram, examples: Any) -> list[Any]:
    """The outputs of a call, and its inputs and buffers afterwards. It changes nothing real."""
    module, (args, kwargs) = program.module(check_guards=False), copy.deepcopy(examples)
    _check_records(module, tree_leaves(examples))
    buffers = {name: buffer.clone() for name, buffer in sorted(module.named_buffers())}
    gpus = {x.device for x in tree_leaves(examples) if isinstance(x, torch.Tensor) and x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus):
        outputs = torch.func.functional_call(module, buffers, tuple(args), kwargs)
    return tree_leaves((outputs, args, kwargs, buffers))


def _check_records(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Has each node raise if its result is not of the recorded shape, on which converters rely."""
    recorded = zip(value_of([*module.graph.find_nodes(op="placeholder")]), inputs, strict=True)
    shapes = ((a.shape, b.shape) for a, b in recorded if isinstance(a, torch.Tensor))
    pairs = (pair for both in shapes for pair in zip(*both, strict=True) if is_dynamic(pair[0]))
    known = {expression_of(size): sympy.Integer(length) for size, length in pairs}

    def check(sizes: list[int], result: torch.Tensor) -> None:
        if list(result.shape) != sizes:
            raise ValueError("the trace has recorded another shape")

    for node in [n for n in module.graph.nodes if isinstance(value_of(n), torch.Tensor)]:
        shape = value_of(node).shape
        sizes = [expression_of(n).xreplace(known) if is_dynamic(n) else int(n) for n in shape]
        if node.op == "call_function" and all(sympy.sympify(n).is_number for n in sizes):
            with module.graph.inserting_after(node):
                module.graph.call_function(check, ([*map(int, sizes)], node))
    module.recompile()


def is_close(got: Any, want: Any) -> bool:
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return type(got) is type(want) and bool(got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    limit = max(2 * torch.finfo(want.dtype).eps, 1e-5) * float(want.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, want, rtol=0, atol=limit, equal_nan=True)
