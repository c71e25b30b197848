"""The element types that TensorRT holds."""

import tensorrt as trt
import torch

TO_TRT = {
    torch.bool: trt.DataType.BOOL,
    torch.uint8: trt.DataType.UINT8,
    torch.int8: trt.DataType.INT8,
    torch.int32: trt.DataType.INT32,
    torch.int64: trt.DataType.INT64,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.float32: trt.DataType.FLOAT,
}
FROM_TRT = {theirs: ours for ours, theirs in TO_TRT.items()}

HELD = frozenset(TO_TRT)
BYTES = frozenset({torch.uint8, torch.int8})
HALVES = frozenset({torch.float16, torch.bfloat16})


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are accumulated."""
    if dtype.is_floating_point:
        return torch.float32
    return torch.int64 if dtype == torch.int64 else torch.int32
