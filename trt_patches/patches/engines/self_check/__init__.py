"""Checks each engine against PyTorch when it is compiled, and runs what disagrees in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.fallback import keep_in_pytorch
from trt_patches.errors import LOG, VerificationError, warn
from trt_patches.fx.marks import RECORD
from trt_patches.fx.nodes import value_of
from trt_patches.mending.partition import Partition
from trt_patches.mending.policy import unchecked
from trt_patches.patching import journal
from trt_patches.patching.context import bound_to
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.reference.data import Data
from trt_patches.upstream import compiled as stock
from trt_patches.upstream import entries, interpreter
from trt_patches.upstream.calls import by_name
from trt_patches.upstream.partitioning import hold_folded_weights_on_cpu
from trt_patches.upstream.pytorch import real_tensors, without_function_modes

from . import examples, report
from .calls import calls_for, traced_spans
from .checker import WRONG, Checker
from .models import cases as cases

PATCH = Patch(
    fault="TensorRT turns about one right network in a hundred into an engine that is silently "
    "wrong, or that dies at its first call.",
    fix="Runs each engine beside PyTorch when it is compiled, and moves the fewest nodes to "
    "PyTorch that make it right.",
    symptoms=("Failed to create execution context",),
)

Inner = Callable[..., Any]
_current: ContextVar[Checker | None] = ContextVar("checker", default=None)
_refusals: ContextVar[list[Exception]] = ContextVar("refusals")


def _compile(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    if _current.get():  # a partition that is split again
        return inner(gm, *args, **kwargs)
    settings = by_name("compile_module", (gm, *args), kwargs)["settings"]
    if reason := unchecked.get() or stock.why_it_cannot_run(settings) or _needs_other_ranks(gm):
        return _recorded(inner(gm, *args, **kwargs), report.record([], {"all": reason}, []))
    inputs, device = gm.graph.find_nodes(op="placeholder"), stock.device_of(settings)
    given, checker = examples.given.get(examples.Given()), Checker()
    spans = given.spans or traced_spans(value_of(inputs))
    data = None
    with checker.skipped.on_error("all"), _in_eager(device):
        data = Data(inputs, given.examples(inputs), device)
    with bound_to(_current, checker):
        compiled = inner(gm, *args, **kwargs)
        root = compiled if isinstance(compiled, GraphModule) else _around(compiled, len(inputs))
        engines, calls = checker.engine_calls(root), []
        try:
            with _in_eager(device):
                with checker.skipped.on_error("all"):
                    if engines and data:
                        calls = calls_for(root, engines, data, spans, checker.skipped)
                checker.check(root, calls)
        except VerificationError as error:
            _refusals.get([]).append(error)
            raise
    checked = [str(call) for call in calls if call.label not in checker.skipped]
    record = report.record(checked, checker.skipped, checker.findings)
    if engines and not checked:
        LOG.warning(
            "self_check could not try every engine: %s", "; ".join(checker.skipped.values())
        )
    if checker.findings:
        journal.note(__name__)
        warn(report.warning(checker.findings))
    del calls, engines, checker
    torch.cuda.empty_cache()
    return _recorded(compiled, record)


def _around(engine: torch.nn.Module, count: int) -> GraphModule:
    """From 2.15, `require_full_compilation` can give a bare engine module."""
    graph = Graph()
    graph.output(graph.call_module("engine", tuple(graph.placeholder("x") for _ in range(count))))
    for node in graph.find_nodes(op="placeholder"):
        node.target = node.name
    return GraphModule({"engine": engine}, graph)


def _recorded(compiled: Any, record: dict[str, Any]) -> Any:
    vars(compiled).setdefault("meta", {})[RECORD] = {"self_check": record}
    for what, reason in record["skipped"].items():
        LOG.info("self_check skipped %s: %s", what, reason)
    return compiled


def _needs_other_ranks(gm: GraphModule) -> str | None:
    """If one rank built and ran more engines than the others, it would wait for ever."""
    names = (str(node.target) for node in gm.graph.nodes if node.op == "call_function")
    is_collective = any("c10d" in name or "nccl" in name for name in names)
    return "the graph exchanges tensors with other processes" if is_collective else None


@contextmanager
def _in_eager(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller or torch.compile are in. The random state stays as it was."""
    gpus = [device] if device.type == "cuda" else []
    with (
        real_tensors(),
        without_function_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device if gpus else -1),
        torch.random.fork_rng(gpus),
    ):
        yield


def _convert(inner: Inner, module: GraphModule, inputs: Any, settings: Any, **rest: Any) -> Any:
    checker = _current.get()
    if checker is None:
        return inner(module, inputs, settings=settings, **rest)
    for earlier in checker.partitions.values():  # stock has freed these by now
        hold_folded_weights_on_cpu(earlier.module)
    partition = Partition(module, inputs, settings, rest.get("engine_cache")).copy()
    engine = inner(module, inputs, settings=settings, **rest)
    checker.partitions[engine] = partition
    return engine


def _backend(inner: Inner, gm: GraphModule, samples: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock backend answers an error with the uncompiled graph."""
    refusals: list[Exception] = []
    with bound_to(examples.given, examples.of_backend(samples)), bound_to(_refusals, refusals):
        compiled = inner(gm, samples, *args, **kwargs)
    if refusals:
        raise refusals[0]
    return compiled


def _was_wrong(node: Node, settings: Any) -> str | None:
    reason: str | None = node.meta.get(WRONG)
    return reason


def install(edits: Edits) -> None:
    interpreter.observe(edits)
    entries.keep_source_lines(edits)
    keep_in_pytorch(edits, _was_wrong)
    edits.intercept(upstream.hook("compile"), examples.compile_model)
    edits.intercept(upstream.hook("dynamo.compile"), examples.compile_program)
    edits.intercept(upstream.hook("backend"), _backend)
    edits.intercept(upstream.hook("compile_module"), _compile)
    edits.intercept(upstream.hook("convert_module"), _convert)
