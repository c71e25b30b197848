"""Which patches have acted in the compile that is under way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .context import bound_to

_PACKAGE = "trt_patches.patches."
_acted: ContextVar[set[str] | None] = ContextVar("acted", default=None)


def note(patch: str, acted: object = True) -> None:
    """`patch` is its name, or the `__name__` of one of its modules."""
    if acted and patch and (names := _acted.get()) is not None:
        names.add(patch.removeprefix(_PACKAGE).split(".")[1] if "." in patch else patch)


@contextmanager
def kept() -> Iterator[tuple[set[str], bool]]:
    """The names so far, and whether this is the outermost call: entry points call each other."""
    outer = _acted.get()
    names = set[str]() if outer is None else outer
    with bound_to(_acted, names):
        yield names, outer is None
