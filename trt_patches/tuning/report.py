"""What `tune` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from trt_patches.diagnose import Report

from .measuring import KINDS, Timing


@dataclass(frozen=True)
class TuningReport:
    """Times are in microseconds. `str()` gives a table of where they go on each side."""

    samples: tuple[str, ...]
    eager: Timing
    plain: Timing  # with the options as they were given
    tuned: Timing
    choice: str | None  # what was changed
    trials: tuple[tuple[str, str], ...]  # each change that was considered, and how it went
    verification: Report

    @property
    def eager_wins(self) -> bool:
        return self.eager.relative_to(self.tuned) < 1

    def __str__(self) -> str:
        sides, lines = (self.eager, self.plain, self.tuned), []
        for number, sample in enumerate(self.samples):
            rows = {kind: [side.kernels[number][kind] for side in sides] for kind in KINDS}
            rows["wall time"] = [side.wall[number] for side in sides]
            lines += [sample, f"  {'in µs':14}{'eager':>9}{'as given':>10}{'tuned':>9}"]
            lines += [
                "  {:14}{:9.0f}{:10.0f}{:9.0f}".format(n, *r) for n, r in rows.items() if any(r)
            ]
        lines += [f"{label}: {outcome}" for label, outcome in self.trials]
        lines.append(f"Chosen: {self.choice or 'the options as given'}.")
        ratio = self.tuned.relative_to(self.eager)
        if self.eager_wins:
            lines.append(f"Eager PyTorch is faster: the module takes {ratio:.2f} times as long.")
        else:
            lines.append(f"The module takes {ratio:.2f} of eager PyTorch's time.")
        return "\n".join(lines)


class Tuning(NamedTuple):
    module: Any
    report: TuningReport
    options: dict[str, Any]  # with these, `torch_tensorrt.compile` gives that module
