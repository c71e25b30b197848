"""Families of ATen operators, without their overloads."""

from __future__ import annotations

import operator
from typing import Any

import torch


def packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(torch.ops.aten, name) for name in names.split())


def overloads(names: str) -> list[Any]:
    """Such as "add.Tensor neg", where no overload stands for the default one."""
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(torch.ops.aten, op), which or "default") for op, _, which in parts]


ATTENTION = frozenset(
    {
        torch.ops.aten.scaled_dot_product_attention,
        torch.ops.aten._scaled_dot_product_flash_attention,
        torch.ops.aten._scaled_dot_product_efficient_attention,
        torch.ops.aten._scaled_dot_product_cudnn_attention,
    }
)


CONVOLUTIONS = packets("convolution conv1d conv2d conv3d")
PRODUCTS = ATTENTION | CONVOLUTIONS | packets("mm bmm addmm baddbmm linear matmul mv dot einsum")
_EPILOGUE = {
    operator.getitem,
    *packets("_native_batch_norm_legit_no_training batch_norm view _reshape_copy _to_copy"),
}
_FUSED = (
    "_convolution",
    "attention",
    "rnn",
    "lstm",
    "gru",
    "transformer",
    "trilinear",
    "conv_transpose",
)


def multiplies_matrices(op: Any) -> bool:
    """Also of the fused operators that only eager PyTorch has."""
    packet = getattr(op, "overloadpacket", None)
    name = getattr(packet, "__name__", "")
    return packet in PRODUCTS or any(word in name for word in _FUSED)


def joins_an_epilogue(op: Any) -> bool:
    """Whether TensorRT can do it in the kernel of the convolution or product before it."""
    is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
    return is_pointwise or getattr(op, "overloadpacket", op) in _EPILOGUE
