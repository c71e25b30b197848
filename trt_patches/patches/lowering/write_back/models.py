"""What `check` compiles for this patch."""

from __future__ import annotations

import torch
from torch import nn

from trt_patches.patching.case import Case, rows


class _Cache(nn.Module):
    keys: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(8, 4))

    def forward(self, position: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        self.keys[position] = key
        return self.keys.sum(0)


def _write_input(cache: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    cache[rows] = values
    return cache.sum(0)


def cases() -> list[Case]:
    return [
        Case(
            "write to an input",
            _write_input,
            [(torch.randn(8, 4), torch.tensor([5, 1]), torch.randn(2, 4))],
        ),
        Case(
            "write to a clone",
            lambda x: x.clone().add_(1) * x,
            rows()[:1],
            frontend="torch.compile",
        ),
        Case(
            "write to a buffer", _Cache(), [(torch.tensor([i]), torch.randn(1, 4)) for i in (0, 3)]
        ),
    ]
