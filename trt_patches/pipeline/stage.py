"""A stage of a compile: the steps that patches have added to it, in their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from trt_patches.patching.edits import Edits


class Step(NamedTuple):
    patch: str
    action: Any
    function: str  # the upstream function that it belongs to, by its name in `upstream.names`


class Stage:
    """`functions` are those that it intercepts. A patch that `order` leaves out comes last."""

    def __init__(self, functions: str, order: str = "") -> None:
        self.functions, self.order = functions.split(), order.split()
        self.steps: Sequence[Step] = ()  # replaced whole, since other threads may be reading it

    def add(self, edits: Edits, action: Any, function: str = "") -> None:
        step = Step(edits.name, action, function or self.functions[0])
        self.steps = sorted([*self.steps, step], key=self._place)
        edits.callback(self._remove, step)

    def chain(self, function: str, inner: Callable[..., Any]) -> Callable[..., Any]:
        """`inner` inside the steps for that function, of which the first is the outermost."""
        for step in reversed(self.steps):
            if step.function == function:
                inner = partial(step.action, inner)
        return inner

    def _place(self, step: Step) -> int:
        return [*self.order, step.patch].index(step.patch)

    def _remove(self, step: Step) -> None:
        self.steps = [other for other in self.steps if other is not step]
