"""Makes the record of a module that is being saved."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from trt_patches.archive import record as stored
from trt_patches.environment import environment
from trt_patches.fx.marks import RECORD, SAMPLES, STATE, WRITES
from trt_patches.fx.nodes import expression_bounds, is_dynamic, value_of
from trt_patches.patching import installed
from trt_patches.pipeline.outline import engine_calls
from trt_patches.upstream import cudagraphs
from trt_patches.upstream.kernel_caches import kernels_of
from trt_patches.upstream.pytorch import expression_of, user_inputs

_NO_SAMPLES = "the module was compiled with no GPU, or is a copy"


def record_of(module: GraphModule, program: ExportedProgram) -> stored.Record:
    caches: dict[bytes, int] = {}  # engines often have the same kernels
    engines = {
        f"{node.name}_engine": _engine(node, engine, caches)
        for node, engine in engine_calls(module)
    }
    samples = module.meta.get(SAMPLES, _NO_SAMPLES)
    if any(engine["is_refittable"] for engine in engines.values()):
        samples = "its engines can be refitted, so their weights may have changed since the compile"
    return {
        "format": stored.FORMAT,
        "environment": environment(),
        "patches": list(installed.active()),
        "compile": module.meta.get(RECORD, {}),
        "inputs": [_input(node, program) for node in user_inputs(program)],
        "writes": module.meta.get(WRITES),
        "state": module.meta.get(STATE, []),
        "engines": engines,
        "kernel_caches": [*map(stored.packed, caches)],
        "samples": [] if isinstance(samples, str) else samples,
        "no_samples": samples if isinstance(samples, str) else None,
    }


def _engine(call: Node, engine: Any, caches: dict[bytes, int]) -> dict[str, Any]:
    strategy, kernels = kernels_of(engine)
    takes_sizes = not all(isinstance(x, torch.Tensor) for x in value_of(call.args))
    is_capturable = not (takes_sizes or cudagraphs.why_not_capturable(engine))
    return {
        "is_capturable": is_capturable,
        "is_refittable": cudagraphs.is_refittable(engine),
        "kernel_strategy": strategy,
        "kernel_cache": caches.setdefault(kernels, len(caches)),
    }


def _input(node: Node, program: ExportedProgram) -> str:
    value = value_of(node)
    if not isinstance(value, torch.Tensor):
        return f"{node.name} = {value}"
    sizes = (
        "{}..{}".format(*expression_bounds(expression_of(n), program.range_constraints))
        if is_dynamic(n)
        else str(n)
        for n in value.shape
    )
    return f"{node.name}: {value.dtype} of shape [{', '.join(sizes)}] on {value.device.type}"
