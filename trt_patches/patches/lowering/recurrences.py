"""Leaves recurrent layers to PyTorch where unrolling them would take minutes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import arguments, bounds, nodes_of, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, change_decompositions, enter
from trt_patches.pipeline.placement import may_choose

PATCH = Patch(
    fault="An LSTM, a GRU or a plain RNN is unrolled into about ten operators for each step, so "
    "that a model with long sequences or many such layers, as Sequencer, compiles for minutes.",
    fix="If a model has more than 256 steps in all, its recurrent layers run whole in PyTorch, "
    "which calls cuDNN.",
)

Inner = Callable[..., Any]
_LAYERS = overloads("lstm.input gru.input rnn_tanh.input rnn_relu.input")
_MOST_STEPS = 256


@dataclass
class _Choice:
    """Of one compile. It is made from the exported graph, and holds while that is decomposed."""

    unrolls: bool = True


def _steps(layer: Node) -> float:
    given = arguments(layer)
    _, length = bounds(value_of(given["input"]).shape[given["batch_first"]])
    return float(length * given["num_layers"] * (1 + given["bidirectional"]))


def _compile(proceed: Proceed, call: Arguments) -> Any:
    with compilation.holding(_Choice()):
        return proceed(call)


def _choose(inner: Inner, program: Any, settings: Any = None) -> Any:
    """A refit lowers the model again outside any compile, and must get the same engines."""
    choice = compilation.held(_Choice)
    if choice and settings and settings.immutable_weights and may_choose(settings):
        layers = (node for node in nodes_of(program.graph_module) if node.target in _LAYERS)
        choice.unrolls = sum(map(_steps, layers)) <= _MOST_STEPS
        compilation.note(__name__, not choice.unrolls)
    return inner(program, settings) if settings else inner(program)


def _if_short(unroll: Inner | None) -> Inner | None:
    choice = compilation.held(_Choice)
    return unroll if choice is None or choice.unrolls else None


def install(edits: Edits) -> None:
    enter(edits, ["dynamo.compile"], _compile)
    around(edits, "pre_lowering", _choose)
    change_decompositions(edits, dict.fromkeys(_LAYERS, _if_short))


class _Tagger(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.RNN(2, 2)

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)[0].softmax(-1)


def _is_left_whole(case: Case, compile: Compile) -> str | None:
    is_whole = any(node.target in _LAYERS for node in nodes_of(compile(case)))
    return None if is_whole else "each of its steps is converted"


def cases() -> list[Case]:
    samples = [(torch.randn(_MOST_STEPS + 1, 1, 2),)]
    unbuilt = {"min_block_size": 10**6}  # the engine for all those steps would take minutes
    return [Case("a long RNN", _Tagger(), samples, options=unbuilt, inspect=_is_left_whole)]
