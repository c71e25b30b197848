"""How one case went."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Verdict:
    """`built` is all that can be said without a GPU; `fallback` is right, but run by PyTorch."""

    verdict: Literal["ok", "built", "fallback", "wrong", "error", "timeout"]
    detail: str = ""

    @property
    def passed(self) -> bool:
        return self.verdict in ("ok", "built")
