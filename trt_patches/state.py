"""Which patches are wanted, and bringing Torch-TensorRT into line with that."""

from __future__ import annotations

import difflib
import importlib
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from .errors import PatchError, strict, warn
from .patching.catalog import NAMES, PATCHES, RELEASES, Patch
from .patching.edits import Edits
from .patching.on_import import when_imported

Names = str | Iterable[str]


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: Literal["applied", "waiting", "skipped", "failed"]
    reason: str
    fault: str
    releases: tuple[str, ...]


_lock = threading.RLock()
_unwanted: dict[str, str] = {}  # name: why
_applied: dict[str, Edits] = {}
_failed: dict[str, str] = {}
_warned: set[str] = set()
_suspensions = 0
_watching = False
_release: str | None = None  # set once torch_tensorrt is imported


def apply(only: Names | None = None, skip: Names | None = None) -> None:
    """Makes the chosen patches, and no others, active: all of them by default.

    Patches named in TRT_PATCHES_DISABLE stay off. Before `torch_tensorrt` is imported, the choice
    waits for that import.
    """
    global _watching
    chosen = NAMES if only is None else _parse(only, "only")
    unwanted = {name: "not named in apply(only=)" for name in NAMES if name not in chosen}
    unwanted |= dict.fromkeys(_parse(skip or (), "skip"), "named in apply(skip=)")
    variable = _parse(os.environ.get("TRT_PATCHES_DISABLE", ""), "TRT_PATCHES_DISABLE")
    unwanted |= dict.fromkeys(variable, "named in TRT_PATCHES_DISABLE")
    with _lock:
        _choose(unwanted)
        first, _watching = not _watching, True
    if first:
        when_imported("torch_tensorrt", _on_import)


def revert() -> None:
    """Takes every patch out. Modules that are already compiled stay as they are."""
    with _lock:
        _choose(dict.fromkeys(NAMES, "reverted"))


@contextmanager
def disabled() -> Iterator[None]:
    """Runs a block on stock Torch-TensorRT. This holds for the whole process, and it nests."""
    _suspend(+1)
    try:
        yield
    finally:
        _suspend(-1)


def status() -> list[PatchStatus]:
    """Says of each patch whether it is applied, waiting, skipped or failed, and why."""
    with _lock:
        return [_status(patch) for patch in PATCHES]


def active() -> list[str]:
    return [name for name in NAMES if name in _applied]


def _status(patch: Patch) -> PatchStatus:
    facts = patch.fault, patch.releases
    if reason := _reason_to_skip(patch):
        return PatchStatus(patch.name, "skipped", reason, *facts)
    if _release is None:
        return PatchStatus(patch.name, "waiting", "torch_tensorrt is not imported yet", *facts)
    if patch.name not in _applied:
        return PatchStatus(patch.name, "failed", _failed.get(patch.name, "rolled back"), *facts)
    reason = "has the fault" if _release in RELEASES else "is untested, but has its hooks"
    return PatchStatus(patch.name, "applied", f"Torch-TensorRT {_release} {reason}", *facts)


def _reason_to_skip(patch: Patch) -> str | None:
    if patch.name in _unwanted:
        return _unwanted[patch.name]
    if _suspensions:
        return "inside disabled()"
    if _release is not None and _nearest_known(_release) not in patch.releases:
        return f"not needed on Torch-TensorRT {_release}"
    return None


def _nearest_known(release: str) -> str:
    from packaging.version import InvalidVersion, Version

    if release in RELEASES:
        return release
    try:
        return RELEASES[0] if Version(release) < Version(RELEASES[0]) else RELEASES[-1]
    except InvalidVersion:
        return RELEASES[-1]


def _parse(names: Names, source: str) -> list[str]:
    words = re.split(r"[,\s]+", names) if isinstance(names, str) else map(str, names)
    parsed = [word.strip().lower().replace("-", "_") for word in words if word.strip()]
    for name in parsed:
        if name not in NAMES:
            hint = "".join(
                f" (did you mean {n!r}?)" for n in difflib.get_close_matches(name, NAMES, 1)
            )
            raise ValueError(f"{source}: unknown patch {name!r}{hint}. Known: {', '.join(NAMES)}")
    return parsed


def _choose(unwanted: dict[str, str]) -> None:
    global _unwanted
    previous, _unwanted = _unwanted, unwanted
    try:
        _reconcile()
    except PatchError:
        _unwanted = previous
        raise


def _suspend(step: int) -> None:
    global _suspensions
    with _lock:
        _suspensions += step
        _reconcile()


def _on_import(module: Any) -> None:
    global _release
    from .upstream import release_of

    with _lock:
        _release = release_of(module)
        _reconcile()


def _reconcile() -> None:
    if _release is None:
        return
    wanted = [patch for patch in PATCHES if not _reason_to_skip(patch)]
    added = [patch.name for patch in wanted if patch.name not in _applied and _install(patch)]
    problems = [f"{p.name} is not applied: {_failed[p.name]}" for p in wanted if p.name in _failed]
    if wanted and _release not in RELEASES:
        known = f"{RELEASES[0]} to {RELEASES[-1]}"
        problems.insert(0, f"Torch-TensorRT {_release} is not a tested release ({known})")
    if problems and strict():
        _remove(added)
        raise PatchError(f"trt_patches: {'; '.join(problems)}")
    removed = [name for name in _applied if name not in {patch.name for patch in wanted}]
    _remove(removed)
    if added or removed:
        _forget_compiled_graphs()
    if news := [problem for problem in problems if problem not in _warned]:
        _warned.update(news)
        warn(f"{'; '.join(news)}. See trt_patches.status().")


def _install(patch: Patch) -> bool:
    edits = Edits(rank=-PATCHES.index(patch))
    try:
        importlib.import_module(f".{patch.module}", __package__).install(edits)
    except BaseException as error:
        edits.close()
        if not isinstance(error, Exception):
            raise
        _failed[patch.name] = f"{type(error).__name__}: {error}"
        return False
    _failed.pop(patch.name, None)
    _applied[patch.name] = edits
    return True


def _remove(names: list[str]) -> None:
    for name in reversed(names):
        _applied.pop(name).close()


def _forget_compiled_graphs() -> None:
    """torch.compile must not hand back a graph that was built under other patches."""
    dynamo = sys.modules.get("torch._dynamo")
    # Naming the backend to torch.compile can be what imports torch_tensorrt: nothing is stale yet.
    if dynamo is not None and not sys.modules["torch"]._guards.TracingContext.try_get():
        dynamo.reset_code_caches()
