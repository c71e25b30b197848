"""What `verify` returns."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from trt_patches.errors import VerificationError

from .compare import Comparison

_NO_ENGINE = "no TensorRT engine was built"
_MOST_NODES = 10


@dataclass(frozen=True)
class SampleResult:
    label: str  # such as "sample 0" or "largest"
    inputs: str
    comparisons: tuple[Comparison, ...] = ()
    error: str | None = None  # what the compiled model raised
    skipped: str | None = None  # why eager PyTorch refuses a size that we made up
    kernels: str = ""  # where an engine has two kinds, those with which it differs

    @property
    def problems(self) -> list[str]:
        found = [f"{c.what}: {c.problem}" for c in self.comparisons if c.problem]
        found = [f"raised {self.error}"] if self.error else found
        return [
            f"{problem} (with {self.kernels})" if self.kernels else problem for problem in found
        ]

    def __str__(self) -> str:
        largest = max((c.max_error or 0 for c in self.comparisons), default=0)
        verdict = "DIFFERS" if self.problems else f"ok, largest error {largest:.3g}"
        ratios = [c.ratio for c in self.comparisons if c.ratio is not None]
        if ratios and not self.problems:
            verdict += f", {max(ratios):.2g} times eager's own"
        if estimated := [c.what for c in self.comparisons if c.estimated]:
            verdict += (
                f" (rounding is estimated for {', '.join(estimated)}: the wider run is far off)"
            )
        verdict = f"skipped, since eager raised {self.skipped}" if self.skipped else verdict
        return "\n    ".join([f"{self.label} ({self.inputs}): {verdict}", *self.problems])


@dataclass(frozen=True, repr=False)
class Report:
    """True if the compiled model agrees with eager PyTorch on every sample."""

    samples: tuple[SampleResult, ...]
    engines: int
    pytorch_ops: tuple[str, ...]
    patches: tuple[str, ...]  # active in the process
    judged_by: str = ""
    changed_by: tuple[str, ...] | None = None  # the patches that acted in the compile, if recorded
    pytorch_nodes: tuple[tuple[str, str], ...] = ()  # each node left to PyTorch, and why
    needs_an_engine: bool = False

    @property
    def problems(self) -> list[str]:
        found = [f"{s.label}, {problem}" for s in self.samples for problem in s.problems]
        return [_NO_ENGINE, *found] if self.needs_an_engine and not self.engines else found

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
        agrees = not any(sample.problems for sample in self.samples)
        verdict = f"The compiled model {'agrees with' if agrees else 'DIFFERS from'} eager PyTorch"
        nodes = [f"  {call}: {reason}" for call, reason in self.pytorch_nodes]
        more = [f"  and {len(nodes) - _MOST_NODES} more"] if len(nodes) > _MOST_NODES else []
        changes = "not recorded" if self.changed_by is None else ", ".join(self.changed_by)
        lines = [
            f"{verdict}." if self.engines else f"{verdict}, but {_NO_ENGINE}: PyTorch runs it all.",
            *map(str, self.samples),
            f"judged by: {self.judged_by}",
            f"engines: {self.engines}",
            f"in PyTorch: {left}",
            *nodes[:_MOST_NODES],
            *more,
            f"changed by: {changes or 'no patch'}",
            f"patches: {len(self.patches) or 'none'} active",
        ]
        return "\n  ".join(lines)
