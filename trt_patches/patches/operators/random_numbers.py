"""Random numbers, which the upstream converters draw once, when the engine is built."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import packet_of
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch

PATCH = Patch(
    fault="`randperm` gives the same order at every call, and `rand` and `randn` fail the build "
    "or, with `truncate_double`, repeat their values.",
    fix="Generates random numbers in PyTorch.",
    last="2.14",
)

_DRAWS = packets("rand randn randperm")


def _draws(node: Node, settings: Any) -> str | None:
    return "an engine would draw its numbers only once" if packet_of(node) in _DRAWS else None


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _draws)


def _shuffled(x: torch.Tensor) -> torch.Tensor:
    return x[torch.randperm(64, device=x.device)] * 2


def _is_drawn_anew(case: Case, compile: Compile) -> str | None:
    compiled, [sample] = compile(case), case.samples
    return "two calls gave one order" if torch.equal(compiled(*sample), compiled(*sample)) else None


def cases() -> list[Case]:
    return [Case("a shuffle", _shuffled, [(torch.arange(64.0),)], inspect=_is_drawn_anew)]
