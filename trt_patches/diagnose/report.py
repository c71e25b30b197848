"""What `verify` returns."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from trt_patches.errors import VerificationError

from .compare import Comparison


@dataclass(frozen=True)
class SampleResult:
    label: str  # such as "sample 0" or "largest"
    inputs: str
    comparisons: tuple[Comparison, ...] = ()
    error: str | None = None  # what the compiled model raised
    skipped: str | None = None  # why eager PyTorch refuses a size that we made up

    @property
    def problems(self) -> list[str]:
        found = [f"{c.what}: {c.problem}" for c in self.comparisons if c.problem]
        return [f"raised {self.error}"] if self.error else found

    def __str__(self) -> str:
        largest = max((c.max_error or 0 for c in self.comparisons), default=0)
        verdict = "DIFFERS" if self.problems else f"ok, largest error {largest:.3g}"
        verdict = f"skipped, since eager raised {self.skipped}" if self.skipped else verdict
        return "\n    ".join([f"{self.label} ({self.inputs}): {verdict}", *self.problems])


@dataclass(frozen=True, repr=False)
class Report:
    """True if the compiled model agrees with eager PyTorch on every sample."""

    samples: tuple[SampleResult, ...]
    engines: int
    pytorch_ops: tuple[str, ...]
    patches: tuple[str, ...]

    @property
    def problems(self) -> list[str]:
        return [f"{s.label}, {problem}" for s in self.samples for problem in s.problems]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        if not self.ok:
            raise VerificationError(str(self))

    def to_json(self) -> str:
        """An error that is not finite is written as null."""

        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {name: None if value == math.inf else value for name, value in pairs}

        return json.dumps({"ok": self.ok, **asdict(self, dict_factory=fields)}, indent=2)

    def __repr__(self) -> str:
        left = ", ".join(self.pytorch_ops) or ("nothing" if self.engines else "everything")
        lines = [
            f"The compiled model {'agrees with' if self.ok else 'DIFFERS from'} eager PyTorch.",
            *map(str, self.samples),
            f"engines: {self.engines}",
            f"in PyTorch: {left}",
            f"patches: {', '.join(self.patches) or 'none'}",
        ]
        return "\n  ".join(lines)
