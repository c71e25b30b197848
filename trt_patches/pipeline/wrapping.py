"""Steps that run around an upstream function: an entry point, a build or a call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits, Wrapper
from trt_patches.upstream.calls import by_name, flat_options

from . import route
from .stage import Stage

Arguments = dict[str, Any]  # of an entry point, all by name
Proceed = Callable[[Arguments], Any]
_WRAPPING = route.PREPARE, route.PARTITION, route.ASSEMBLE, route.BUILD, route.RUN, route.LOAD


def enter(
    edits: Edits, points: Iterable[str], step: Callable[[Proceed, Arguments], Any] | None = None
) -> None:
    """`step(proceed, arguments)` runs around each of those entry points.

    With or without a step, later stages find the arguments in `Compilation.calls`.
    """
    for point in points:
        edits.intercept(upstream.hook(point), _entry(point))
        if step:
            route.ENTRY.add(edits, step, point)


def set_defaults(edits: Edits, points: Iterable[str], defaults: Mapping[str, Any]) -> None:
    """Changes the defaults of some options. A value that the user passes wins."""
    enter(edits, points, lambda proceed, arguments: proceed({**defaults, **arguments}))


def around(edits: Edits, function: str, step: Wrapper) -> None:
    """`step(inner, *args, **kwargs)` runs around a function of the stage that names it."""
    [stage] = [stage for stage in _WRAPPING if function in stage.functions]
    edits.intercept(upstream.hook(function), _chained(stage, function))
    stage.add(edits, step, function)


@functools.cache
def _entry(point: str) -> Wrapper:
    takes_one_dict = point == "backend_options"

    def intercepted(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def call(arguments: Arguments) -> Any:
            with compilation.during(calls={**compilation.current().calls, point: arguments}):
                return inner(arguments) if takes_one_dict else inner(**arguments)

        given = by_name(point, args, kwargs)
        return route.ENTRY.chain(point, call)(flat_options(given) if takes_one_dict else given)

    return intercepted


@functools.cache
def _chained(stage: Stage, function: str) -> Wrapper:
    return lambda inner, /, *args, **kwargs: stage.chain(function, inner)(*args, **kwargs)
