"""Tells a fault from rounding.

The compiled model's error against a higher-precision run may be about twice eager's own against
that run.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

TF32_EPSILON = 2**-10  # engines multiply float32 matrices in TF32
_LIMIT = 2  # on the ratio of the two errors, as RMS
_LEAST_RELATIVE = 2e-5  # GPU kernels for exp, sin and the like are not correctly rounded
_AROUND_ZERO = 1e-6  # where there is no value to give a scale
_NO_REFERENCE = 0.3  # if eager is this far from the wider run, more than precision differs
_LEAST_FILL = 256
_FILL_GAP = 8


@dataclass(frozen=True)
class Finding:
    wrong: Tensor  # the elements to blame, if any
    ratio: float | None = None  # of the error to eager's own; None if that was only estimated


@dataclass(frozen=True)
class Tolerance:
    """The user's `rtol` and `atol`, or else what rounding explains."""

    rtol: float | None = None
    atol: float | None = None
    epsilon: float = 0.0  # of the coarsest arithmetic on the way
    products: int = 0  # rounding errors add up like a random walk over these

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be zero or more, not {value!r}")

    @property
    def is_explicit(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def judge(self, want: Tensor, got: Tensor, references: Sequence[Tensor]) -> Finding:
        """Of finite vectors. `references` are from the wider run, then from coarser ones."""
        precision = torch.finfo(want.dtype)
        want, got = want.double(), got.double()
        if self.is_explicit:
            return Finding((got - want).abs() > (self.atol or 0) + (self.rtol or 0) * want.abs())
        wrong, ratios = torch.zeros_like(want, dtype=torch.bool), []
        for band in bands(want.abs()):
            others = [reference[band].double() for reference in references]
            found = self._judge_band(want[band], got[band], others, precision)
            wrong[band] = found.wrong
            ratios.append(found.ratio)
        return Finding(wrong, max((r for r in ratios if r is not None), default=None))

    def _judge_band(
        self, want: Tensor, got: Tensor, references: list[Tensor], precision: torch.finfo
    ) -> Finding:
        scale = rms(want)
        least = precision.smallest_normal * precision.eps if scale else _AROUND_ZERO
        slack = _LEAST_RELATIVE * (want.abs() + scale) + least
        if references:
            wide, *coarser = references
            own = max(((run - wide).abs() for run in (want, *coarser)), key=rms)
            if rms(own) <= _NO_REFERENCE * scale:
                rounding = precision.eps / 3 * want.abs()
                return _against(own.maximum(rounding), (got - wide).abs(), slack)
        steps = max(self.epsilon, precision.eps) / 2 * math.sqrt(1 + self.products)
        estimate = steps * (want.abs() + scale) / 2
        return Finding(_against(estimate, (got - want).abs(), slack, tail=4).wrong)


def _against(own: Tensor, error: Tensor, slack: Tensor, tail: float = 1) -> Finding:
    """Both as a whole, and for each element against the worst of eager's."""
    typical = rms(own)
    count = _effective_count(own)
    limit = _LIMIT * (1 + 8 / count + 1 / math.sqrt(count))  # few errors are a poor sample
    allowed = limit * typical + rms(slack)
    each = allowed if rms(error) > allowed else 2 * limit * tail * own.max() + slack
    return Finding(error > each, rms(error) / (typical or rms(slack)))


def _effective_count(errors: Tensor) -> float:
    """The number of errors that count: all if they are normal, and fewer if a few dominate."""
    squares = (errors / (errors.max().item() or 1)).square()
    fourth = squares.square().sum().item()
    return min(len(errors), 3 * squares.sum().item() ** 2 / fourth) if fourth else len(errors)


def bands(sizes: Tensor) -> Iterator[Tensor]:
    """Separates huge values, such as a mask's fill, which would hide errors in the other values."""
    rest = torch.ones_like(sizes, dtype=torch.bool)
    while rest.any():
        top = sizes[rest].max()
        band = rest & (sizes > top / 4)
        below = sizes[rest & ~band]
        apart = top >= _LEAST_FILL and not (below * _FILL_GAP > sizes[band].min()).any()
        yield band if apart else rest
        rest = rest & ~band & apart


def rms(values: Tensor) -> float:
    top = values.abs().max().item()  # the squares of float64's largest would overflow
    return top * (values / top).square().mean().sqrt().item() if 0 < top < math.inf else top
