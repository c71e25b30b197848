"""Whether a program is also right at a size that its trace has ruled out."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from trt_patches.fx.aliases import written_bases
from trt_patches.fx.nodes import constant_of, is_dynamic, value_of
from trt_patches.upstream.pytorch import expression_of, tree_leaves

from .exporter import Axis, Exporter

REFUSALS = RuntimeError, ValueError, AssertionError, IndexError  # of sizes that a model rejects


def agrees(exporter: Exporter, program: ExportedProgram, sizes: Mapping[Axis, int]) -> bool:
    """For what PyTorch assumed of a size, which decides broadcasting and strides.

    The program is compared with a trace at those very sizes, which runs the same kernels.
    """
    examples = exporter.examples(sizes)
    try:
        want = _effects(exporter.export({}, sizes), examples)
    except Exception as error:
        return type(error) in REFUSALS  # then no answer is the right one
    try:
        got = _effects(program, examples)
    except REFUSALS:
        return False
    return are_close(got, want)


def failure_at(exporter: Exporter, sizes: Mapping[Axis, int]) -> Exception | None:
    try:
        exporter.export({}, sizes)
    except Exception as error:
        return error
    return None


def is_refused(exporter: Exporter, sizes: Mapping[Axis, int]) -> bool:
    """Whether the model itself raises at those sizes, and not only its export over a range."""
    return type(failure_at(exporter, sizes)) in REFUSALS


def _effects(program: ExportedProgram, examples: Any) -> list[Any]:
    module = program.module(check_guards=False)
    _check_records(module, tree_leaves(examples))
    return effects(module, examples)


def effects(module: GraphModule, examples: Any) -> list[Any]:
    """The outputs of a call, and its inputs and state afterwards. It changes nothing real."""
    args, kwargs = copy.deepcopy(examples)
    written = {id(constant_of(n)) for n in written_bases(module).ever if n.op == "get_attr"}
    weights = [(name, x) for name, x in module.named_parameters() if id(x) in written]
    state = {name: x.detach().clone() for name, x in sorted([*module.named_buffers(), *weights])}
    with trial_call(examples):
        outputs = torch.func.functional_call(module, state, tuple(args), kwargs)
    return tree_leaves((outputs, args, kwargs, state))


@contextlib.contextmanager
def trial_call(examples: Any) -> Iterator[None]:
    """It records no gradients, and each such call draws the same random numbers."""
    gpus = {x.device for x in tree_leaves(examples) if isinstance(x, torch.Tensor) and x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus):
        yield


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


def are_close(got: Sequence[Any], want: Sequence[Any]) -> bool:
    return len(got) == len(want) and all(map(_is_close, got, want))


def _is_close(got: Any, want: Any) -> bool:
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return type(got) is type(want) and bool(got == want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    limit = max(2 * torch.finfo(want.dtype).eps, 1e-5) * float(want.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, want, rtol=0, atol=limit, equal_nan=True)
