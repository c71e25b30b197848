"""Keeping float32 arithmetic in a weakly typed network, whose builder may choose half instead."""

from __future__ import annotations

from collections.abc import Sequence

import tensorrt as trt

from .net import MARK, kind_of

_ARITHMETIC = {"CUMULATIVE", "ELEMENTWISE", "FILL", "MATRIX_MULTIPLY", "REDUCE", "UNARY"}


def is_weakly_typed(network: trt.INetworkDefinition) -> bool:
    return not network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)


def needing_float32(layers: Sequence[trt.ILayer]) -> list[trt.ILayer]:
    """Of one operator's layers. If it computes in float32, so must all that carry the values."""
    norms = [layer for layer in layers if kind_of(layer).name == "NORMALIZATION"]
    wide = [x for x in layers if x not in norms and x.get_output(0).dtype == trt.float32]
    computes = norms or any(kind_of(layer).name in _ARITHMETIC for layer in wide)
    return norms + wide if computes else []


def pin_float32(layers: Sequence[trt.ILayer]) -> None:
    for layer in needing_float32(layers):
        layer.precision = trt.float32


def obey_pins(network: trt.INetworkDefinition, config: trt.IBuilderConfig) -> None:
    """A layer's precision is only a wish unless the builder is told otherwise."""
    layers = map(network.get_layer, range(network.num_layers))
    if any(MARK in layer.name and layer.precision_is_set for layer in layers):
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
