"""The state of the compile that is under way in this thread."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

T = TypeVar("T")
_PACKAGE = "trt_patches.patches."


@dataclass(frozen=True)
class Lowering:
    """One graph on its way through the lowering stages."""

    settings: Any
    is_branch: bool  # whether it is a branch of a `torch.cond` in another graph
    notes: dict[str, Any] = field(default_factory=dict)  # what a patch keeps for a later stage


@dataclass(frozen=True)
class Compilation:
    """A stage sets some fields with `during`, for as long as it lasts."""

    acted: set[str] | None = None  # the patches that have changed something
    calls: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by entry point
    usual_sizes: Mapping[Any, int] | None = None  # by symbol, since a trace may be at other sizes
    lowering: Lowering | None = None
    interpreter: Any = None  # of the engine that is being converted
    node: Any = None  # that is being converted
    branch: str = ""  # the prefix of the `torch.cond` branch that holds this node
    unchecked: str | None = None  # why the self-check is to leave the engines alone
    private: Mapping[type, Any] = field(default_factory=dict)  # see `holding`


_current = ContextVar("compilation", default=Compilation())  # noqa: B039


def current() -> Compilation:
    return _current.get()


@contextmanager
def during(**changes: Any) -> Iterator[None]:
    token = _current.set(replace(current(), **changes))
    try:
        yield
    finally:
        _current.reset(token)


def holding(value: object) -> AbstractContextManager[None]:
    """Hands an object from one step of a patch to those inside it, which ask by its class."""
    return during(private={**current().private, type(value): value})


def held(kind: type[T]) -> T | None:
    return current().private.get(kind)


def lowering() -> Lowering:
    """For rules and passes, which run only while a graph is lowered."""
    found = current().lowering
    assert found is not None
    return found


def note(patch: str, acted: object = True) -> None:
    """Records that a patch has acted. `patch` is its name, or the `__name__` of its module."""
    if acted and patch and (names := current().acted) is not None:
        names.add(patch.removeprefix(_PACKAGE).split(".")[1] if "." in patch else patch)
