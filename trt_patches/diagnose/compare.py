"""Whether two results agree."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trt_patches.fx.nodes import brief
from trt_patches.upstream.pytorch import keystr, tree_flatten_with_path, tree_leaves

_ROUNDINGS = 4
_LEAST_RELATIVE = 2e-5  # GPU kernels for exp, sin and the like are not correctly rounded
_LEAST_ABSOLUTE = 1e-6


@dataclass(frozen=True)
class Tolerance:
    """The user's `rtol` and `atol`, or else what rounding explains."""

    rtol: float | None = None
    atol: float | None = None
    epsilon: float = 0.0  # of the coarsest arithmetic on the way
    products: int = 0  # rounding errors add up like a random walk over these

    def limit(self, want: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        size = want.abs()
        if self.rtol is not None or self.atol is not None:
            return (self.atol or 0) + (self.rtol or 0) * size
        epsilon = max(self.epsilon, torch.finfo(dtype).eps)
        relative = max(_ROUNDINGS * epsilon * math.sqrt(1 + self.products), _LEAST_RELATIVE)
        ordinary = size[size < torch.finfo(dtype).max / 4]  # masks would dwarf the rest
        typical = ordinary.square().mean().sqrt() if ordinary.numel() else 0
        return _LEAST_ABSOLUTE + relative * (size + typical)


@dataclass(frozen=True)
class Comparison:
    what: str  # such as "output[1]", "input[0]" or "buffer keys"
    problem: str | None = None
    max_error: float | None = None


def compare(what: str, want: Any, got: Any, tolerance: Tolerance) -> Iterator[Comparison]:
    """One comparison for each leaf of a nested result."""
    wanted, found = tree_flatten_with_path(want)[0], tree_leaves(got)
    if len(wanted) != len(found):
        yield Comparison(what, f"has {len(found)} values, expected {len(wanted)}")
        return
    for (path, a), b in zip(wanted, found, strict=True):
        yield Comparison(what + keystr(path), *_leaf(a, b, tolerance))


def _leaf(want: Any, got: Any, tolerance: Tolerance) -> tuple[str | None, float | None]:
    if isinstance(want, (bool, int, float)):  # an engine gives numbers as tensors
        if isinstance(got, torch.Tensor) and got.numel() == 1:
            got = got.item()
        if isinstance(want, float) and isinstance(got, float):
            return _values(torch.tensor(want), torch.tensor(got), tolerance)
    if not isinstance(want, torch.Tensor):
        equal = type(want) is type(got) and want == got
        return None if equal else f"is {got!r}, expected {want!r}", None
    if not isinstance(got, torch.Tensor) or (want.shape, want.dtype) != (got.shape, got.dtype):
        return f"is {brief(got)}, expected {brief(want)}", None
    got = got.to(want.device)
    if want.is_complex():
        want, got = torch.view_as_real(want.resolve_conj()), torch.view_as_real(got.resolve_conj())
    return _values(want, got, tolerance)


def _values(
    want: torch.Tensor, got: torch.Tensor, tolerance: Tolerance
) -> tuple[str | None, float]:
    wrong = (want != got) & ~(want.isnan() & got.isnan())
    if not wrong.any():
        return None, 0.0
    if want.is_floating_point():
        error = (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf).where(wrong, 0)
        wrong &= error.isinf() | (error > tolerance.limit(want.double(), want.dtype))
    else:
        error = (got.long() - want.long()).double().abs()
    largest = error.max().item()
    if not wrong.any():
        return None, largest
    worst = [int(i) for i in torch.unravel_index(error.where(wrong, -1).argmax(), want.shape)]
    ours, theirs = (t[tuple(worst)].item() for t in (got, want))
    values = (
        f"{ours:.6g}, expected {theirs:.6g}"
        if isinstance(ours, float)
        else f"{ours}, expected {theirs}"
    )
    return f"{int(wrong.sum())} of {want.numel()} values differ; at {worst} it is {values}", largest
