"""An engine that TensorRT refuses to launch, which the stock runtimes do not notice.

One cause is an empty output: PyTorch gives it the address 0, which TensorRT takes for unbound.
Only the Python runtime can be mended from here.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import PatchWarning, package_of, warn
from trt_patches.fx.nodes import describe, extremes, tensors_of
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream.compiled import allocates_outputs, uses_cpp_runtime

PATCH = Patch(
    fault="When TensorRT refuses to launch an engine, as it does if an output is empty, the "
    "outputs are garbage and nothing is raised.",
    fix="In the Python runtime, binds empty outputs and raises on a refusal. For the C++ "
    "runtime, warns of an output that can be empty.",
    last="2.14",
    reports=("https://github.com/pytorch/TensorRT/pull/4662",),
)


@functools.cache
def _somewhere(device: int) -> torch.Tensor:
    return torch.empty(1, device=torch.device("cuda", device))


def _convert(inner: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    engine = inner(module, *args, **kwargs)
    outputs = module.graph.output_node().all_input_nodes
    empty = [node for node in outputs if _may_be_empty(node)]
    if 0 < len(empty) < len(outputs) and uses_cpp_runtime(engine) and not allocates_outputs(engine):
        warn(
            f"when the result of {describe(empty[0])} is empty, this release's C++ runtime skips "
            "the engine and returns garbage for its other outputs. Name the operator in "
            "torch_executed_ops, or use Torch-TensorRT 2.15"
        )
    return engine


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
            raise RuntimeError("TensorRT could not launch the engine: its log says why")
        return launched

    edits.set(trt.IExecutionContext, "set_tensor_address", bind)
    edits.set(trt.IExecutionContext, "execute_async_v3", launch)
    edits.intercept(upstream.hook("convert_module"), _convert)


def _runs_or_warns(case: Case, compile: Compile) -> str | None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = compile(case)
    [x] = case.samples[0]
    warned = any(warning.category is PatchWarning for warning in caught)
    return None if warned or torch.equal(compiled(x)[1], x + 1) else "the engine was not launched"


def cases() -> list[Case]:
    return [
        Case(
            "an empty output beside another",
            lambda x: (x[2:2], x + 1),
            rows()[:1],
            needs_gpu=True,
            inspect=_runs_or_warns,
        )
    ]
