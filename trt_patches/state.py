"""Which patches are wanted: `apply`, `revert`, `disabled` and `status`."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from .errors import LOG, PatchError
from .patching import installed
from .patching.catalog import NAMES, Names, parse, record
from .patching.on_import import when_imported
from .patching.patch import RELEASES


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: Literal["applied", "waiting", "skipped", "failed"]
    reason: str
    fault: str
    releases: tuple[str, ...]


_lock = threading.RLock()
_unwanted: dict[str, str] = {}  # name: why
_suspensions = 0
_watching = False
_release: str | None = None  # set once torch_tensorrt is imported


def apply(only: Names | None = None, skip: Names | None = None) -> None:
    """Makes the chosen patches, and no others, active: all of them by default.

    Patches named in TRT_PATCHES_DISABLE stay off. Before `torch_tensorrt` is imported, the choice
    waits for that import.
    """
    global _watching
    chosen = NAMES if only is None else parse(only, "only")
    unwanted = {name: "not named in apply(only=)" for name in NAMES if name not in chosen}
    unwanted |= dict.fromkeys(parse(skip or (), "skip"), "named in apply(skip=)")
    variable = parse(os.environ.get("TRT_PATCHES_DISABLE", ""), "TRT_PATCHES_DISABLE")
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
    """Runs a block on unpatched Torch-TensorRT. This holds for the whole process, and it nests."""
    _suspend(+1)
    try:
        yield
    finally:
        _suspend(-1)


def status() -> list[PatchStatus]:
    """Says of each patch whether it is applied, waiting, skipped or failed, and why."""
    with _lock:
        return [_status(name) for name in NAMES]


def _status(name: str) -> PatchStatus:
    facts = record(name).fault, record(name).releases
    if reason := _reason_to_skip(name) or installed.not_needed.get(name):
        return PatchStatus(name, "skipped", reason, *facts)
    if _release is None:
        return PatchStatus(name, "waiting", "torch_tensorrt is not imported yet", *facts)
    if name not in installed.applied:
        return PatchStatus(name, "failed", installed.failed.get(name, "rolled back"), *facts)
    reason = "has the fault" if _release in RELEASES else "is untested, but has its hooks"
    return PatchStatus(name, "applied", f"Torch-TensorRT {_release} {reason}", *facts)


def _reason_to_skip(name: str) -> str | None:
    if name in _unwanted:
        return _unwanted[name]
    if _suspensions:
        return "inside disabled()"
    if _release is not None and _has_the_faults_of(_release).isdisjoint(record(name).releases):
        return f"not needed on Torch-TensorRT {_release}"
    return None


def _has_the_faults_of(release: str) -> set[str]:
    """A build from before a release, as NVIDIA's containers have, can lack that release's fixes."""
    from .upstream import is_prerelease

    place = RELEASES.index(_nearest_known(release))
    return {RELEASES[place], RELEASES[max(place - is_prerelease(), 0)]}


def _nearest_known(release: str) -> str:
    from packaging.version import InvalidVersion, Version

    if release in RELEASES:
        return release
    try:
        return RELEASES[0] if Version(release) < Version(RELEASES[0]) else RELEASES[-1]
    except InvalidVersion:
        return RELEASES[-1]


def _choose(unwanted: dict[str, str]) -> None:
    global _unwanted
    previous, _unwanted = _unwanted, unwanted
    try:
        _reconcile()
    except PatchError:
        _unwanted = previous
        raise
    _announce()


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
        _announce()


def _reconcile() -> None:
    if _release is not None:
        from .upstream.pytorch import forget_compiled_graphs

        wanted = [name for name in NAMES if not _reason_to_skip(name)]
        known = f"{RELEASES[0]} to {RELEASES[-1]}"
        untested = f"Torch-TensorRT {_release} is not a tested release ({known})"
        caveats = [untested] if wanted and _release not in RELEASES else []
        # torch.compile must not hand back a graph that was built under other patches.
        installed.reconcile(wanted, caveats, on_change=forget_compiled_graphs)


def _announce() -> None:
    if _release is not None and (names := installed.active()):
        LOG.info("applied to Torch-TensorRT %s: %s", _release, ", ".join(names))
