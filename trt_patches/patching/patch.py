"""What a patch says of itself.

A patch is a module, or a package, below `trt_patches.patches`. Its name is the module's. It has:

- `PATCH`, its record. That holds only literals, so it can be read without importing torch.
- `install(edits)`, which makes its changes.
- `cases()`, the models that fail without it.
- Perhaps `not_needed()`, which says why this TensorRT has no use for it, or returns None.
- Perhaps `stand_by(edits)`, for where `install` has failed: it refuses the models that need it.
"""

from __future__ import annotations

from dataclasses import dataclass

RELEASES = ("2.11", "2.12", "2.13", "2.14", "2.15")


@dataclass(frozen=True, kw_only=True)
class Patch:
    fault: str
    fix: str
    first: str = RELEASES[0]  # of the releases that have the fault
    last: str = RELEASES[-1]
    symptoms: tuple[str, ...] = ()  # error texts that users see; a silent fault has none
    reports: tuple[str, ...] = ()  # upstream's threads

    @property
    def releases(self) -> tuple[str, ...]:
        return RELEASES[RELEASES.index(self.first) : RELEASES.index(self.last) + 1]
