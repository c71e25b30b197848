"""Tensor and size arithmetic on TensorRT's INetworkDefinition, independent of ATen.

A `Size` is an int or a run-time integer with the same operators, so one piece of code serves static
and dynamic shapes. A `Tensor` has Python's operators and knows its shape as sizes.
"""

from .dtypes import BYTES, HALVES, HELD, accumulator
from .gather import put_along, put_rows, take, take_along
from .net import Net
from .shapes import broadcast_shapes
from .size import (
    INFINITY,
    Dim,
    Size,
    Unknown,
    ceil_div,
    highest,
    is_static,
    lowest,
    maximum,
    minimum,
    product,
    same,
    typical,
)
from .tensor import (
    MAX_RANK,
    Tensor,
    as_tensor,
    concat,
    constant,
    full,
    iota,
    position_type,
    scalar,
    where,
    wrap,
)

__all__ = [
    "BYTES",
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
    "as_tensor",
    "broadcast_shapes",
    "ceil_div",
    "concat",
    "constant",
    "full",
    "highest",
    "iota",
    "is_static",
    "lowest",
    "maximum",
    "minimum",
    "position_type",
    "product",
    "put_along",
    "put_rows",
    "same",
    "scalar",
    "take",
    "take_along",
    "typical",
    "where",
    "wrap",
]
