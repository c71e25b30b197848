"""What a workload is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONTENDERS = ("copy", "eager", "inductor", "stock", "patched")


@dataclass(frozen=True)
class Problem:
    model: Callable[..., Any]
    inputs: tuple[torch.Tensor, ...]
    dynamic: tuple[Any, ...] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    frontend: str = "export"  # or "torch.compile"
    atol: float | None = None
    cuda_graphs: bool = False  # for Inductor
    strict: bool = False  # of the export


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    make: Callable[[], Problem]  # late, so that only one workload holds memory
    contenders: tuple[str, ...] = CONTENDERS
    stock_since: str = "2.11"  # before this release, the stock engine hangs or takes minutes
