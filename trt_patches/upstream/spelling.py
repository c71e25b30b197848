"""Operators as people spell them, turned into the names that Torch-TensorRT matches."""

from __future__ import annotations

import re
from typing import Any

import torch

from .pytorch import OpOverload, OpOverloadPacket, qualified_name

# What a TorchScript-era name has become by the time that the graph is partitioned.
_LOWERED = {
    "layer_norm": "native_layer_norm",
    "group_norm": "native_group_norm",
    "batch_norm": "_native_batch_norm_legit_no_training",
    "softmax": "_softmax",
    "view": "_reshape_copy",
    "reshape": "_reshape_copy",
    "flatten": "_reshape_copy",
    "transpose": "permute",
    "to": "_to_copy",
    "masked_fill": "where",
    "index_add": "index_put",
    "index_fill": "index_put",
    "_convolution": "convolution",
    **{f"conv{kind}{n}d": "convolution" for kind in ("", "_transpose") for n in (1, 2, 3)},
}
_SPELLING = re.compile(r"(?:torch\.ops\.)?(\w+)(?:::|\.)(\w+)(?:\.(\w+))?")


def resolve(spelling: Any) -> OpOverload | OpOverloadPacket | None:
    """The operator; None for anything else, such as `operator.getitem`; LookupError for a typo."""
    if isinstance(spelling, (OpOverload, OpOverloadPacket)):
        return spelling
    match = _SPELLING.fullmatch(spelling.strip()) if isinstance(spelling, str) else None
    if not match or not ("::" in spelling or spelling.strip().startswith(("torch.ops.", "aten."))):
        return None
    namespace, name, overload = match.groups()
    try:
        packet = getattr(getattr(torch.ops, namespace), name)
        found: OpOverload | OpOverloadPacket = getattr(packet, overload) if overload else packet
    except AttributeError:
        raise LookupError(spelling) from None
    return found


def operator_names(spelling: Any) -> set[Any]:
    """Every overload that is meant, in-place ones by their out-of-place form."""
    try:
        op = resolve(spelling)
    except LookupError:
        op = None
    if op is None:
        return {spelling}
    packet = op.overloadpacket if isinstance(op, OpOverload) else op
    namespace, name = qualified_name(packet).split("::")
    space = getattr(torch.ops, namespace)
    if name.endswith("_") and not name.endswith("__") and hasattr(space, name[:-1]):
        name = name[:-1]
    elif isinstance(op, OpOverload):
        return {f"torch.ops.{op}"}
    names = [name, _LOWERED[name]] if namespace == "aten" and name in _LOWERED else [name]
    return {f"torch.ops.{namespace}.{n}.{o}" for n in names for o in getattr(space, n).overloads()}
