"""Calls a model, its compiled form and the reference runs, each with its own state."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trt_patches.upstream.pytorch import tree_map_only

from .leaves import Leaf, leaves_of
from .samples import Sample
from .snapshot import Snapshot, Weights, overwrite, state_of

Model = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Side:
    function: Model
    mode: Any = None  # a context in which it is called


@dataclass(frozen=True)
class Effects:
    output: Any
    leaves: dict[str, list[Leaf]]  # of the output, the inputs and the state, after the call


class Runs:
    """Each variant of the model is a "side".

    Sides may share buffers, so each one's state is restored before its call.
    """

    def __init__(self, eager: Model, compiled: Model) -> None:
        self._eager, self._compiled = eager, compiled
        self._written: list[torch.Tensor] = []
        self._states: dict[Side, Snapshot] = {}
        self._start = self._level()
        # Once freed, eager's results could be found in memory by an engine that writes nothing.
        self._held: deque[Any] = deque(maxlen=4)

    def track_writes(self, weights: Weights) -> None:
        """After trial calls: parameters that those wrote to count as state from here on."""
        self._start.restore()
        self._written = weights.restore()
        self._start = self._level()

    def rewind(self) -> None:
        """Forgets the history of each side."""
        self._states.clear()

    def trial(self, side: Side, sample: Sample, probe: Any = None) -> None:
        """Makes a call that does not change the side's saved state."""
        self._states.get(side, self._start).restore()
        inputs = sample.copy()
        with probe or contextlib.nullcontext():
            self._held.append(side.function(*inputs.args, **inputs.kwargs))

    def effects(self, side: Side, sample: Sample) -> Effects:
        self._states.get(side, self._start).restore()
        inputs = sample.copy()
        with side.mode or contextlib.nullcontext():
            output = side.function(*inputs.args, **inputs.kwargs)
            found = {"output": output, "input": inputs.args, "keyword": inputs.kwargs}
            own = state_of(side.function)
            for name, tensor in self._state().items():
                kind = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
                found[f"{kind} {name}"] = own.get(name, tensor)
            leaves = {what: leaves_of(value) for what, value in found.items()}
        self._held.append(output)
        self._states[side] = Snapshot(self._eager, self._compiled, self._written)
        return Effects(tree_map_only(torch.Tensor, torch.clone, output), leaves)

    def _state(self) -> dict[str, torch.Tensor]:
        written = set(self._written)
        named = state_of(self._eager).items()
        return {k: t for k, t in named if t in written or not isinstance(t, torch.nn.Parameter)}

    def _level(self) -> Snapshot:
        """Earlier calls may have made the two modules' states differ."""
        own = state_of(self._compiled)
        for name, tensor in self._state().items():
            if name in own and own[name].shape == tensor.shape:
                overwrite(own[name], tensor)
        return Snapshot(self._eager, self._compiled, self._written)
