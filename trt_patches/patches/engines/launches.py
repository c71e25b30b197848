"""An engine that TensorRT refuses to launch, which the stock runtimes do not notice.

One cause is an empty output: PyTorch gives it the address 0, which TensorRT takes for unbound.
Only the Python runtime can be mended from here.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import package_of, warn
from trt_patches.fx.nodes import bounds, describe, tensors_of
from trt_patches.patching.edits import Edits
from trt_patches.upstream.compiled import uses_cpp_runtime


@functools.cache
def _somewhere(device: int) -> torch.Tensor:
    return torch.empty(1, device=torch.device("cuda", device))


def _convert(inner: Callable[..., Any], module: GraphModule, *args: Any, **kwargs: Any) -> Any:
    engine = inner(module, *args, **kwargs)
    outputs = module.graph.output_node().all_input_nodes
    empty = [node for node in outputs if _may_be_empty(node)]
    if 0 < len(empty) < len(outputs) and uses_cpp_runtime(engine):
        warn(
            f"when the result of {describe(empty[0])} is empty, this release's C++ runtime skips "
            "the engine and returns garbage for its other outputs. Name the operator in "
            "torch_executed_ops, or use Torch-TensorRT 2.15"
        )
    return engine


def _may_be_empty(node: Node) -> bool:
    return any(bounds(size)[0] <= 0 for tensor in tensors_of(node) for size in tensor.shape)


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
