"""Whether two results agree."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_patches.fx.nodes import brief
from trt_patches.reference.tolerance import Tolerance

from .leaves import Leaf


@dataclass(frozen=True)
class Comparison:
    what: str  # such as "output[1]", "input[0]" or "buffer keys"
    problem: str | None = None
    max_error: float | None = None
    ratio: float | None = None  # its error against a higher-precision run, as a multiple of eager's
    estimated: bool = False  # the higher-precision run was unusable, so rounding was estimated


def compare(
    what: str,
    want: list[Leaf],
    got: list[Leaf],
    references: Sequence[list[Leaf]],
    tolerance: Tolerance,
) -> Iterator[Comparison]:
    """One comparison for each leaf. `references` are the results that `Tolerance` asks for."""
    if problem := _structure(want, got):
        yield Comparison(what, problem)
        return
    if any(_structure(want, reference) for reference in references):
        references = ()
    for a, b, *others in zip(want, got, *references, strict=True):
        yield _leaf(what + a.path, a.value, b.value, [leaf.value for leaf in others], tolerance)


def compare_by(function: Callable[[Any, Any], Any], want: Any, got: Any) -> Comparison:
    """Compares with the user's function.

    It may assert, or return a truth value or a description of what is wrong.
    """
    try:
        verdict = function(want, got)
    except AssertionError as error:
        verdict = " ".join(str(error).split()) or False
    if isinstance(verdict, str):
        return Comparison("output", verdict or None)
    agrees = torch.as_tensor(True if verdict is None else verdict)
    if agrees.dtype != torch.bool:
        raise TypeError(f"compare must return True, False, None or a message, not {verdict!r}")
    name = getattr(function, "__name__", "compare")
    return Comparison("output", None if agrees.all() else f"{name} says that it differs")


def _structure(want: list[Leaf], got: list[Leaf]) -> str | None:
    for verb, ours, theirs in (("lacks", want, got), ("has an extra", got, want)):
        names = {leaf.names for leaf in theirs}
        if odd := [leaf.path for leaf in ours if leaf.names and leaf.names not in names]:
            return f"{verb} {', '.join(odd)}"
    if len(want) != len(got):
        return f"has {len(got)} values, expected {len(want)}"
    moved = (
        f"has {b.path} for {a.path}" for a, b in zip(want, got, strict=True) if a.names != b.names
    )
    return next(moved, None)


def _leaf(what: str, want: Any, got: Any, others: list[Any], tolerance: Tolerance) -> Comparison:
    if isinstance(want, (bool, int, float)) and isinstance(got, Tensor) and got.numel() == 1:
        got = got.item()  # an engine gives numbers as tensors
    if isinstance(want, (float, np.ndarray)) and type(want) is type(got):
        want, got, *others = map(torch.as_tensor, (want, got, *others))
    if not isinstance(want, Tensor):
        equal = type(want) is type(got) and want == got
        return Comparison(what, None if equal else f"is {got!r}, expected {want!r}")
    if not isinstance(got, Tensor) or (want.shape, want.dtype) != (got.shape, got.dtype):
        return Comparison(what, f"is {brief(got)}, expected {brief(want)}")
    if not all(isinstance(other, Tensor) and other.shape == want.shape for other in others):
        others = []
    want, got, *others = (_real(t.to(want.device)) for t in (want, got, *others))
    return _values(what, want, got, others, tolerance)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _values(
    what: str, want: Tensor, got: Tensor, others: list[Tensor], tolerance: Tolerance
) -> Comparison:
    wrong = (want != got) & ~(want.isnan() & got.isnan())
    if not wrong.any():
        return Comparison(what, None, 0.0)
    ratio, estimated = None, False
    if want.is_floating_point():
        error = (got.double() - want.double()).abs().nan_to_num(math.inf, math.inf).where(wrong, 0)
        finite = want.double().isfinite() & got.double().isfinite()
        found = tolerance.judge(want[finite], got[finite], [other[finite] for other in others])
        wrong[finite] &= found.wrong
        ratio, estimated = found.ratio, bool(others and found.ratio is None and finite.any())
    else:
        error = (got.long() - want.long()).double().abs()
    problem = _described(want, got, wrong, error) if wrong.any() else None
    if problem and ratio is not None and error.isfinite().all():
        problem += f"; the error is {ratio:.3g} times eager's own"
    return Comparison(what, problem, error.max().item(), ratio, estimated)


def _described(want: Tensor, got: Tensor, wrong: Tensor, error: Tensor) -> str:
    worst = [int(i) for i in torch.unravel_index(error.where(wrong, -1).argmax(), want.shape)]
    ours, theirs = (t[tuple(worst)].item() for t in (got, want))
    form = ".6g" if isinstance(ours, float) else ""
    count = f"{int(wrong.sum())} of {want.numel()} values differ"
    return f"{count}; at {worst} it is {ours:{form}}, expected {theirs:{form}}"
