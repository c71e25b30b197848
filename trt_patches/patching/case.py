"""A model that shows a patch's fault. Eager PyTorch gives the right answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.export import Dim

Compile = Callable[["Case"], Any]


@dataclass(frozen=True)
class Case:
    name: str
    model: Callable[..., Any]
    samples: Sequence[tuple[Any, ...]]  # compiled with the first
    dynamic: tuple[Any, ...] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    frontend: Literal["export", "top", "torch.compile", "torchscript"] = "export"
    may_fall_back: bool = False
    needs_gpu: bool = False  # the fault is in a kernel or in the runtime, not in the network
    is_fatal: bool = False  # without the patch, the process dies
    # For a fault that is not in the values: says what is wrong, in place of comparing them.
    inspect: Callable[[Case, Compile], str | None] | None = None


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def refuses_zeros(case: Case, compile: Compile) -> str | None:
    """For a model that checks its inputs."""
    compiled, sample = compile(case), case.samples[0]
    compiled(*sample)
    try:
        compiled(*map(torch.zeros_like, sample))
    except RuntimeError:
        return None
    return "nothing was raised"


def rows() -> list[tuple[Tensor]]:
    """Sample matrices of several lengths, for use with `length()`."""
    return [(torch.randn(n, 4),) for n in (6, 3, 40)]


def length(most: int = 4096) -> tuple[dict[int, Any]]:
    return ({0: Dim("length", min=2, max=most)},)


def grids() -> list[tuple[Tensor]]:
    """Samples for use with `batch_and_length()`."""
    return [(torch.randn(*sizes, 4),) for sizes in ((2, 7), (5, 3))]


def batch_and_length() -> tuple[dict[int, Any]]:
    return ({0: Dim("batch", min=2, max=8), 1: Dim("length", min=2, max=16)},)
