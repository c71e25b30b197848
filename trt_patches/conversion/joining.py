"""Converts the linear layers that read the same rows as one product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches.fx.epilogues import is_a_linear_layer
from trt_patches.fx.families import WHOLE_VIEWS
from trt_patches.fx.nodes import arguments, constant_of, maker_of, readers_of, value_of
from trt_patches.network import Tensor
from trt_patches.upstream import interpreter
from trt_patches.upstream.registry import converts_by_stock

_ALIGNMENT = 8
_MOST_JOINED = 4  # layers, whose results then all need memory at once

# By interpreter, the results of joined layers whose nodes have not yet had their turn.
_waiting: WeakKeyDictionary[Any, dict[Node, trt.ITensor]] = WeakKeyDictionary()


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


def part_of_one_product(node: Node, multiply: Callable[[Any], Tensor]) -> trt.ITensor:
    """The first of the layers calls `multiply` with the weights and the bias of them all."""
    results = _waiting.setdefault(interpreter.current(), {})
    if node not in results:
        layers = joinable(node)
        whole, start = multiply(_joined_weights(layers)), 0
        for layer in layers:
            width = value_of(layer).shape[-1]
            results[layer] = whole.window(whole.rank - 1, start, width).raw
            start += width
    return results.pop(node)


def _joined_weights(layers: list[Node]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """They are joined on the host, so that the GPU holds no further copy."""
    given = [arguments(layer) for layer in layers]
    matrices = [constant_of(each["weight"]).detach().cpu() for each in given]
    biases = [
        constant_of(each["bias"]).detach().cpu() if each["bias"] else matrix.new_zeros(len(matrix))
        for each, matrix in zip(given, matrices, strict=True)
    ]
    return torch.cat(matrices), torch.cat(biases) if any(each["bias"] for each in given) else None
