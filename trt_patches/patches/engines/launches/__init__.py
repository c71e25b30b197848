"""Handles an engine that TensorRT refuses to launch, which the unpatched runtimes do not notice.

One cause is an empty output: PyTorch gives it the address 0, which TensorRT takes for unbound. Only
the Python runtime can be patched from Python, so the C++ runtime gets no such output.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import ConversionError, package_of
from trt_patches.fx.nodes import describe, extremes, tensors_of
from trt_patches.mending.partition import Partition
from trt_patches.mending.splice import Split, splice
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around, keep_in_pytorch, leave_to_pytorch
from trt_patches.upstream.contexts import REFUSED_LAUNCH

from . import marks

PATCH = Patch(
    fault="When TensorRT refuses to launch an engine, as it does if an output is empty, the "
    "outputs are garbage and nothing is raised.",
    fix="Raises if the launch fails. With the C++ runtime, that is checked at the first call with "
    "each set of sizes. Binds empty outputs in the Python runtime, and for the C++ runtime leaves "
    "a result that can be empty to PyTorch.",
    last="2.14",
    reports=("https://github.com/pytorch/TensorRT/pull/4662",),
)


Inner = Callable[..., Any]
_REASON = "its result can be empty, and this C++ runtime would then skip the whole engine"


class _Splicing:
    """Held while a partition may be replaced by its parts, which a trial build may not."""


@functools.cache
def _somewhere(device: int) -> torch.Tensor:
    return torch.empty(1, device=torch.device("cuda", device))


def _convert(inner: Inner, module: GraphModule, inputs: Any, settings: Any, **rest: Any) -> Any:
    """Moves empty outputs to PyTorch. Their inputs become outputs in turn, until none is empty."""
    outputs = module.graph.output_node().all_input_nodes
    empty = [node for node in outputs if _may_be_empty(node) and node.op == "call_function"]
    is_skipped = 0 < len(empty) < len(outputs) and upstream.runs_in_cpp(settings)
    if not is_skipped or compilation.held(_Splicing) is None:
        return inner(module, inputs, settings=settings, **rest)
    if settings.require_full_compilation:
        raise ConversionError(f"{describe(empty[0])} cannot be in an engine: {_REASON}")
    makers = (n.all_input_nodes[0] if n.target is operator.getitem else n for n in empty)
    leave_to_pytorch(makers, _REASON)
    return Split(Partition(module, inputs, settings, rest.get("engine_cache")).split())


def _compile(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    with compilation.holding(_Splicing()):
        compiled = inner(*args, **kwargs)
    splice(compiled)
    return compiled


def _may_be_empty(node: Node) -> bool:
    return any(0 in extremes(size) for tensor in tensors_of(node) for size in tensor.shape)


def install(edits: Edits) -> None:
    stock_bind = trt.IExecutionContext.set_tensor_address
    stock_launch = trt.IExecutionContext.execute_async_v3

    def bind(context: Any, name: str, memory: int) -> Any:
        if not memory and 0 in context.get_tensor_shape(name):
            memory = _somewhere(torch.cuda.current_device()).data_ptr()
        return stock_bind(context, name, memory)

    def launch(context: Any, stream_handle: int) -> Any:
        launched = stock_launch(context, stream_handle)
        if not launched and package_of(sys._getframe(1)) == "torch_tensorrt":
            raise RuntimeError(REFUSED_LAUNCH)
        return launched

    edits.set(trt.IExecutionContext, "set_tensor_address", bind)
    edits.set(trt.IExecutionContext, "execute_async_v3", launch)
    around(edits, "convert_module", _convert)
    around(edits, "compile_module", _compile)
    around(edits, "call_engine", marks.call)
    keep_in_pytorch(edits)


def _runs(case: Case, compile: Compile) -> str | None:
    [x] = case.samples[0]
    return None if torch.equal(compile(case)(x)[1], x + 1) else "the engine was not launched"


def cases() -> list[Case]:
    return [
        Case(
            "an empty output beside another",
            lambda x: (x[2:2], x + 1),
            rows()[:1],
            needs_gpu=True,
            inspect=_runs,
        )
    ]
