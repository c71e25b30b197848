"""Families of ATen operators, without their overloads."""

from __future__ import annotations

import operator
from typing import Any

import torch


def packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(torch.ops.aten, name) for name in names.split())


def overloads(names: str) -> list[Any]:
    """Parses names such as "add.Tensor neg". A name without an overload means the default one."""
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(torch.ops.aten, op), which or "default") for op, _, which in parts]


ATTENTION = packets(
    "scaled_dot_product_attention _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)

RESHAPES = packets("view reshape _reshape_copy")
UNIT_AXES = packets("squeeze unsqueeze")  # these add or drop an axis of size 1
PERMUTATIONS = packets("permute transpose t")
REARRANGEMENTS = RESHAPES | UNIT_AXES | PERMUTATIONS  # each element appears once in the result
WHOLE_VIEWS = REARRANGEMENTS | packets("expand clone alias")  # in an engine, a clone is no copy
VIEWS_AND_CASTS = WHOLE_VIEWS | packets("_to_copy")  # these pass every value on
VIEWS = WHOLE_VIEWS | packets("slice select")
SPLITS = packets("split split_with_sizes chunk")
GATHERS = packets("index index_select gather embedding flip roll repeat")
JOINS = packets("cat constant_pad_nd")
MADE_OF_SLICES = packets(  # by their converters
    "flip roll glu slice_scatter select_scatter pad _pad_circular linalg_cross reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d"
)

SUMS = packets("sum mean prod amax amin max min any all var std")  # and what reduces like one
NORMS = packets("_softmax _log_softmax native_layer_norm layer_norm _fused_rms_norm rms_norm")
LONGEST_UNROLLED = 6  # TensorRT may compute a reduction of so few terms from slices

MATRIX_PRODUCTS = packets("mm bmm matmul linear")
VECTOR_PRODUCTS = packets("mv dot")
BIASED_PRODUCTS = packets("addmm baddbmm")
CONVOLUTIONS = packets("convolution conv1d conv2d conv3d")
PRODUCTS = MATRIX_PRODUCTS | VECTOR_PRODUCTS | BIASED_PRODUCTS | CONVOLUTIONS | ATTENTION
PRODUCTS |= packets("einsum")
# These work on each element by itself, but PyTorch does not tag them as pointwise.
_UNTAGGED = packets(
    "leaky_relu prelu _prelu_kernel floor_divide copy detach native_dropout _to_copy batch_norm "
    "_native_batch_norm_legit_no_training"
)
_FUSED = "_convolution attention rnn lstm gru transformer trilinear conv_transpose".split()


def is_a_grouped_product(op: Any) -> bool:
    """Of a mixture of experts. transformers has its own for the types that PyTorch's lacks."""
    return str(op) in ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def multiplies_matrices(op: Any) -> bool:
    """Whether the operator multiplies matrices, counting fused ones that only eager PyTorch has."""
    packet = getattr(op, "overloadpacket", None)
    name = getattr(packet, "__name__", "")
    return packet in PRODUCTS or any(word in name for word in _FUSED)


def is_elementwise(op: Any) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(op, "tags", ())
    return is_tagged or getattr(op, "overloadpacket", None) in _UNTAGGED


def joins_an_epilogue(op: Any) -> bool:
    """Whether TensorRT can do it in the kernel of the convolution or product before it."""
    is_a_reshape = getattr(op, "overloadpacket", None) in RESHAPES
    return is_elementwise(op) or is_a_reshape or op is operator.getitem
