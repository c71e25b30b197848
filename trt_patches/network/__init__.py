"""A small algebra over TensorRT's INetworkDefinition. It knows TensorRT, not ATen.

A `Size` is an int or a run-time integer with the same operators, so one piece of code serves
static and dynamic shapes. A `Tensor` has Python's operators and knows its shape as sizes.
"""

from .dtypes import HALVES, HELD, accumulator
from .net import Net
from .size import (
    INFINITY,
    Dim,
    Size,
    Unknown,
    ceil_div,
    highest,
    lowest,
    maximum,
    minimum,
    product,
    same,
    typical,
)
from .tensor import MAX_RANK, Tensor, broadcast_shapes, concat, where

__all__ = [
    "HALVES",
    "HELD",
    "INFINITY",
    "MAX_RANK",
    "Dim",
    "Net",
    "Size",
    "Tensor",
    "Unknown",
    "accumulator",
    "broadcast_shapes",
    "ceil_div",
    "concat",
    "highest",
    "lowest",
    "maximum",
    "minimum",
    "product",
    "same",
    "typical",
    "where",
]
