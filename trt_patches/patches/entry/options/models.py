"""What `check` compiles for this patch."""

from __future__ import annotations

import torch

from trt_patches.patching.case import Case, rows


def cases() -> list[Case]:
    return [
        Case(
            "old options",
            lambda x: x.relu(),
            rows()[:1],
            options={
                "enabled_precisions": {torch.float16},
                "make_refittable": False,
                "refit": False,
            },
        )
    ]
