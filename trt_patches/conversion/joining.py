"""Finds the linear layers that read the same rows, and could be one product."""

from __future__ import annotations

import torch
from torch.fx import Node

from trt_patches.fx.epilogues import is_a_linear_layer
from trt_patches.fx.families import WHOLE_VIEWS
from trt_patches.fx.nodes import arguments, maker_of, readers_of, value_of
from trt_patches.upstream import interpreter
from trt_patches.upstream.registry import converts_by_stock

_ALIGNMENT = 8
_MOST_JOINED = 4  # layers, whose results then all need memory at once


def joinable(layer: Node) -> list[Node]:
    """All the layers that read its rows, or none. `early_reads` relies on their being one kernel.

    A refit must find each weight as it is.
    """
    layers = sorted(filter(is_a_linear_layer, readers_of(maker_of(layer.args[0]))))
    are_alike = all(each.args[0] is layer.args[0] and _is_plain(each) for each in layers)
    is_frozen = interpreter.current().compilation_settings.immutable_weights
    return layers if are_alike and is_frozen and len(layers) <= _MOST_JOINED else []


def _is_plain(layer: Node) -> bool:
    """Whether it has constant weights that need no padding."""
    if layer.target is not torch.ops.aten.linear.default or not converts_by_stock(layer):
        return False
    _, *weights = filter(None, arguments(layer).values())
    if any(weight.op != "get_attr" for weight in weights):
        return False
    matrix, *biases = value_of(weights)
    is_aligned = not any(size % _ALIGNMENT for size in matrix.shape)
    return is_aligned and all(bias.shape == matrix.shape[:1] for bias in biases)


def leaves_the_engine(layer: Node) -> bool:
    return any(reader.op == "output" for reader in readers_of(layer, WHOLE_VIEWS))
