"""Checks each engine against PyTorch when it is compiled, and runs what disagrees in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from trt_patches.errors import LOG, VerificationError, warn
from trt_patches.fx.marks import RECORD
from trt_patches.fx.nodes import value_of
from trt_patches.mending.partition import Partition
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter, keep_in_pytorch, observe
from trt_patches.reference.data import Data
from trt_patches.upstream import compiled as stock
from trt_patches.upstream import entries
from trt_patches.upstream.calls import by_name
from trt_patches.upstream.partitioning import hold_folded_weights_on_cpu
from trt_patches.upstream.pytorch import real_tensors, without_function_modes

from . import examples, report
from .calls import calls_for, traced_spans
from .checker import Checker
from .models import cases as cases

PATCH = Patch(
    fault="TensorRT miscompiles about one correct network in a hundred into an engine that is "
    "silently wrong, or that crashes at its first call.",
    fix="Compares each engine with PyTorch at compile time, and moves to PyTorch the fewest nodes "
    "that make the result correct.",
    symptoms=("Failed to create execution context",),
)

Inner = Callable[..., Any]


class _Refusals(list[Exception]):
    """Errors that the upstream torch.compile backend would hide by running the graph uncompiled."""


def _compile(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    if compilation.held(Checker):  # a partition that is split again
        return inner(gm, *args, **kwargs)
    settings = by_name("compile_module", (gm, *args), kwargs)["settings"]
    unchecked = compilation.current().unchecked
    if reason := unchecked or stock.why_it_cannot_run(settings) or _needs_other_ranks(gm):
        return _recorded(inner(gm, *args, **kwargs), report.record([], {"all": reason}, []))
    inputs, device = gm.graph.find_nodes(op="placeholder"), stock.device_of(settings)
    given, checker = examples.given(), Checker()
    spans = given.spans or traced_spans(value_of(inputs))
    data = None
    with checker.skipped.on_error("all"), _in_eager(device):
        data = Data(inputs, given.examples(inputs), device)
    with compilation.holding(checker):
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
            if (refusals := compilation.held(_Refusals)) is not None:
                refusals.append(error)
            raise
    checked = [str(call) for call in calls if call.label not in checker.skipped]
    record = report.record(checked, checker.skipped, checker.findings)
    if engines and not checked:
        LOG.warning(
            "self_check could not try every engine: %s", "; ".join(checker.skipped.values())
        )
    if checker.findings:
        compilation.note(__name__)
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
    """Runs eagerly, whatever modes the caller or torch.compile are in.

    The random state stays as it was.
    """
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
    checker = compilation.held(Checker)
    if checker is None:
        return inner(module, inputs, settings=settings, **rest)
    for earlier in checker.partitions.values():  # upstream has freed these by now
        hold_folded_weights_on_cpu(earlier.module)
    partition = Partition(module, inputs, settings, rest.get("engine_cache")).copy()
    engine = inner(module, inputs, settings=settings, **rest)
    checker.partitions[engine] = partition
    return engine


def _backend(proceed: Proceed, call: Arguments) -> Any:
    with compilation.holding(refusals := _Refusals()):
        compiled = proceed(call)
    if refusals:
        raise refusals[0]
    return compiled


def install(edits: Edits) -> None:
    observe(edits)
    entries.keep_source_lines(edits)
    keep_in_pytorch(edits)
    enter(edits, ["compile", "dynamo.compile"])
    enter(edits, ["backend"], _backend)
    around(edits, "compile_module", _compile)
    around(edits, "convert_module", _convert)
