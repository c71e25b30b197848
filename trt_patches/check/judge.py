"""Compiles one case and says how it went."""

from __future__ import annotations

import copy
import importlib
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from trt_patches.diagnose import verify
from trt_patches.errors import one_line
from trt_patches.patching import catalog
from trt_patches.patching.case import Case, Function
from trt_patches.patching.edits import Edits
from trt_patches.pipeline import change_decompositions
from trt_patches.upstream import does, offline
from trt_patches.upstream.pytorch import reset_dynamo, tree_map_only

from .verdict import Verdict


class _InPlaceOfEngine(torch.nn.Module):
    """Runs a graph in place of an engine.

    It hides the graph, which must not count as falling back to PyTorch, and returns sizes as
    tensors, as an engine does.
    """

    def __init__(self, interpreter: Any, engine: bytes) -> None:
        super().__init__()
        self._run = torch.fx.Interpreter(interpreter.module).run

    def forward(self, *inputs: Any) -> Any:
        results = self._run(*inputs)
        return (
            results
            if does("sizes as engine outputs")
            else tree_map_only(int, torch.tensor, results)
        )


def prepare(edits: Edits) -> None:
    """With no GPU, engines are built for real, and PyTorch runs in their place."""
    if not torch.cuda.is_available():
        offline.answer_device_queries(edits)
        offline.instead_of_running(edits, _InPlaceOfEngine)
        # Attention traces to this only on the CPU, and it has no converter.
        change_decompositions(
            edits, {torch.ops.aten._safe_softmax.default: lambda _: torch.softmax}
        )
    importlib.import_module("torch_tensorrt")


def cases_of(patch: str) -> list[Case]:
    torch.manual_seed(0)
    return list(catalog.load(patch).cases())


def all_cases() -> list[tuple[str, Case]]:
    return [(patch, case) for patch in catalog.NAMES for case in cases_of(patch)]


def judge(case: Case, engines_run: bool) -> Verdict:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = case.model if isinstance(case.model, torch.nn.Module) else Function(case.model)
    samples = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), list(case.samples))
    case = replace(case, model=copy.deepcopy(model).to(device).eval(), samples=samples)
    right = Verdict("ok" if engines_run else "built")
    try:
        with torch.no_grad(), _attention_that_converts():
            if case.inspect:
                problem = case.inspect(case, _compile)
                return Verdict("wrong", problem) if problem else right
            report = verify(case.model, _compile(case), case.samples)
    except Exception as error:
        return Verdict("error", one_line(error))
    if errors := [sample.error for sample in report.samples if sample.error]:
        return Verdict("error", errors[0])
    if engines_run and not report.ok:
        return Verdict("wrong", report.problems[0])
    if (report.pytorch_ops or not report.engines) and not case.may_fall_back:
        return Verdict("fallback", ", ".join(report.pytorch_ops))
    return right


def _attention_that_converts() -> AbstractContextManager[Any]:
    """The CPU's fused attention has no converter."""
    return nullcontext() if torch.cuda.is_available() else sdpa_kernel(SDPBackend.MATH)


def _compile(case: Case) -> Any:
    import torch_tensorrt

    model: Any = copy.deepcopy(case.model)
    inputs = copy.deepcopy(case.samples[0])
    options = {"min_block_size": 1, "pass_through_build_failures": True, **case.options}
    options |= {} if torch.cuda.is_available() else offline.options()
    if case.frontend == "torch.compile":
        reset_dynamo()
        model = model.function if isinstance(model, Function) else model  # for unpatched 2.11
        return torch.compile(model, backend="torch_tensorrt", options=options)
    if case.frontend == "top":
        return torch_tensorrt.compile(model, inputs=list(inputs), **options)
    if case.frontend == "torchscript":
        traced = torch.jit.trace(model, inputs)  # type: ignore[no-untyped-call]
        return torch_tensorrt.compile(traced, ir="dynamo", inputs=list(inputs), **options)
    dynamic = (case.dynamic,) if case.dynamic and isinstance(model, Function) else case.dynamic
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic)
    return torch_tensorrt.dynamo.compile(program, inputs=list(inputs), **options)
