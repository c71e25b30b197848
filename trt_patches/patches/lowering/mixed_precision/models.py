"""What `check` compiles for this patch."""

from __future__ import annotations

import torch
from torch import nn

from trt_patches.patching.case import Case, length, rows


def _rotary(x: torch.Tensor) -> torch.Tensor:
    rates = 100.0 ** -(torch.arange(4, device=x.device) / 4)
    return x * torch.outer(torch.arange(x.shape[0], device=x.device).float(), rates).cos()


def cases() -> list[Case]:
    half = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
    return [
        Case(
            "rotary angles under autocast",
            _rotary,
            [rows()[0], (torch.randn(4096, 4),)],
            length(),
            half,
        ),
        Case(
            "layer norm under autocast",
            nn.LayerNorm(4),
            [(torch.randn(6, 4) * 100000.0,)],
            options=half,
        ),
    ]
