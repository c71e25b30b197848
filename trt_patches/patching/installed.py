"""Installs and removes patches. The caller holds the lock."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trt_patches.errors import LOG, PatchError, strict, warn

from . import catalog
from .edits import Edits

_RANK = -1  # whoever else intercepts a function runs inside the patches, unless they ask not to
applied: dict[str, Edits] = {}
failed: dict[str, str] = {}  # name: why
not_needed: dict[str, str] = {}
_standing_by: dict[str, Edits] = {}  # of patches that failed
_reported: set[str] = set()


def active() -> list[str]:
    return [name for name in catalog.NAMES if name in applied]


def reconcile(wanted: Sequence[str], caveats: Sequence[str], on_change: Callable[[], None]) -> None:
    """Leaves only the wanted patches applied. In strict mode, any problem leaves all unchanged."""
    added = [name for name in wanted if name not in applied and _install(name)]
    problems = [*caveats, *(f"{n} is not applied: {failed[n]}" for n in wanted if n in failed)]
    if problems and strict():
        _remove(added)
        _stand_down(list(_standing_by))
        raise PatchError(f"trt_patches: {'; '.join(problems)}")
    removed = [name for name in applied if name not in wanted]
    _remove(removed)
    _stand_down([name for name in _standing_by if name not in wanted])
    if added or removed:
        on_change()
    if news := [problem for problem in problems if problem not in _reported]:
        _reported.update(news)
        warn(f"{'; '.join(news)}. See trt_patches.status().")


def _install(name: str) -> bool:
    edits = Edits(_RANK, name)
    failed.pop(name, None)
    _standing_by.pop(name, Edits()).close()
    not_needed.pop(name, None)
    try:
        module = catalog.load(name)
        if reason := getattr(module, "not_needed", lambda: None)():
            not_needed[name] = reason
            return False
        module.install(edits)
    except BaseException as error:
        edits.close()
        if not isinstance(error, Exception):
            raise
        LOG.debug("%s could not be applied", name, exc_info=True)
        failed[name] = f"{type(error).__name__}: {error}"
        _stand_by(name)
        return False
    applied[name] = edits
    return True


def _stand_by(name: str) -> None:
    """Lets a failed patch reject models that need it, if the self-check cannot see its fault."""
    edits = _standing_by[name] = Edits(_RANK, name)
    try:
        getattr(catalog.load(name), "stand_by", lambda edits: None)(edits)
    except Exception:
        LOG.debug("%s cannot stand by either", name, exc_info=True)
        edits.close()


def _stand_down(names: Sequence[str]) -> None:
    for name in names:
        _standing_by.pop(name).close()


def _remove(names: Sequence[str]) -> None:
    for name in reversed(names):
        applied.pop(name).close()
