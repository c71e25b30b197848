"""Tells a gross fault of an engine from rounding, ties and overflow that PyTorch also has.

Its "peers" are other valid PyTorch runs of the same graph: see `peers.py`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.families import multiplies_matrices
from trt_patches.fx.nodes import brief, downstream, tensors_of

from .peers import Peers
from .tolerance import TF32_EPSILON, bands, rms

LIMIT = 10  # times PyTorch's own error. Correct engines stay below 4, and faults are far above.
_LEAST_EPSILON = 2e-5  # GPU kernels for exp, sin and the like are not correctly rounded
_FAR_OFF = 0.1
_FEW = 64  # elements


def epsilon_of(module: GraphModule, also_in: Sequence[torch.dtype] = ()) -> float:
    """The epsilon of an engine's least precise arithmetic. Float32 products count as TF32."""
    nodes = list(module.graph.nodes)
    types = {*also_in, *(tensor.dtype for tensor in tensors_of(nodes))}
    found = [torch.finfo(t).eps for t in types if t.is_floating_point and t.itemsize > 1]
    products = any(multiplies_matrices(node.target) for node in nodes)
    return max(_LEAST_EPSILON, TF32_EPSILON * products, *found)


def random_nodes(module: GraphModule) -> set[Node]:
    """The nodes whose values depend on random numbers."""
    return set(downstream(module.graph.nodes, _draws))


def _draws(node: Node) -> bool:
    """Attention and dropout have the tag also where they drop nothing."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    is_idle = "dropout" in str(node.target) and not all(node.args[1:3])
    return is_tagged and not is_idle and not multiplies_matrices(node.target)


def difference(
    want: Any, got: Any, peers: Peers, place: int, epsilon: float, is_random: bool = False
) -> str | None:
    """What is wrong with one result, which is at `place` among those of the peers."""
    if not isinstance(want, Tensor):  # a size, which an engine may give as a tensor
        want, got = torch.as_tensor(want), torch.as_tensor(got).reshape(())
        want = want.to(got.dtype)
    if not isinstance(got, Tensor):
        return f"is {got!r}, expected {brief(want)}"
    if got.dtype != want.dtype and (want.dtype, got.dtype) != (torch.float64, torch.float32):
        return f"is {brief(got)}, expected {brief(want)}"
    if got.shape != want.shape:
        may_vary = is_random or any(_shape(run[place]) != want.shape for run in peers.pushed)
        return None if may_vary else f"is {brief(got)}, expected {brief(want)}"
    want = want.to(got.device)
    if is_random or torch.equal(want, got):
        return None
    try:
        if want.is_floating_point():
            return _of_floats(want, got, peers, place, epsilon)
        return _of_integers(want, got, peers, place)
    except (RuntimeError, IndexError, ValueError):  # a peer has failed, most likely for memory
        return _without_peers(want.cpu(), got.cpu(), epsilon)


def _without_peers(want: Tensor, got: Tensor, epsilon: float) -> str | None:
    """Compares without reference runs.

    Rounding and ties cannot be measured then, so only a result that is far off overall counts as
    wrong.
    """
    if not want.is_floating_point():
        wrong = (want != got).float()
        return _described(want, got, wrong) if wrong.mean() > _FAR_OFF else None
    finite = want.float().isfinite()
    error = (got.float() - want.float()).abs().nan_to_num(math.inf, math.inf).where(finite, 0)
    is_far = rms(error) > max(_FAR_OFF, 3 * LIMIT * epsilon) * rms(want.float().where(finite, 0))
    return _described(want, got, error) if is_far else None


def _shape(value: Any) -> torch.Size:
    return torch.as_tensor(value).shape


def _results(runs: Sequence[Sequence[Any]], place: int, like: Tensor) -> list[Tensor]:
    found = (torch.as_tensor(run[place]).to(like.device) for run in runs)
    return [result for result in found if result.shape == like.shape]


def _of_integers(want: Tensor, got: Tensor, peers: Peers, place: int) -> str | None:
    """Compares integers.

    The peers change far more elements than an engine does, but not always the same ones.
    """
    wrong, most = want != got, 0
    for result in _results([peers.coarse, *peers.pushed], place, want):
        wrong &= result == want
        most = max(most, int((result != want).sum()))
    return _described(want, got, wrong.float()) if wrong.sum() > most / 4 else None


def _of_floats(want: Tensor, got: Tensor, peers: Peers, place: int, epsilon: float) -> str | None:
    """Each further test takes further runs, so it is made only if the one before has failed."""
    largest = torch.finfo(got.dtype).max
    working = torch.float64 if got.dtype == torch.float64 else torch.float32

    def flat(values: Tensor) -> Tensor:
        return values.to(working).clamp(-largest, largest).flatten()

    ours, theirs = flat(got), flat(want)
    if _is_close(theirs, ours, epsilon):
        return None
    found = _results([peers.coarse, peers.exact], place, want)
    if len(found) < 2:  # rounding has changed a size
        return None
    coarse, exact = found
    overflows = ~(want.isfinite() & coarse.isfinite()) & exact.isfinite()
    excused = want.isnan() | coarse.isnan() | exact.isnan() | overflows
    excused = (excused | (_same_item(excused) & ~got.isfinite())).flatten()
    exact = exact.to(torch.promote_types(exact.dtype, working)).clamp(-largest, largest).flatten()
    error = (ours - exact).abs().nan_to_num(math.inf, math.inf)
    rounding = max(torch.finfo(got.dtype).eps, _LEAST_EPSILON) / 3
    own = (flat(coarse) - exact).abs().maximum(rounding * exact.abs())
    jumps = torch.zeros_like(error)

    def excess() -> Tensor | None:
        kept = ~(excused | jumps.isnan())
        if _is_explained(exact[kept], error[kept], own[kept], jumps[kept], epsilon):
            return None
        return (error - 2 * jumps).where(kept, 0)

    if excess() is None:
        return None
    for result in _results(peers.shaken if want.numel() < _FEW else [], place, want):
        own = own.fmax((flat(result) - exact).abs())
    for result in _results([[want] * (place + 1), *peers.pushed] * bool(peers.pushed), place, want):
        jumps = jumps.maximum((flat(result) - exact).abs())
    if (wrong := excess()) is None:
        return None
    typical = own[~excused].max().item()
    return f"{_described(want, got, wrong)}, where PyTorch's own error is at most {typical:.2g}"


def _same_item(marked: Tensor) -> Tensor:
    """An engine may spread inf and NaN differently from PyTorch, but not across the batch."""
    return (
        marked.any(tuple(range(1, marked.dim())), keepdim=True)
        if marked.dim() > 1
        else marked.any()
    )


def _is_close(want: Tensor, got: Tensor, epsilon: float) -> bool:
    """Within what a few roundings would explain."""
    error = (got - want).abs()
    if error.isnan().any():
        return False
    for band in bands(want.abs()):
        errors, values = (error, want) if band.all() else (error[band], want[band])
        if errors.max() > 4 * epsilon * values.abs().max():
            return False
        if rms(errors) > 5 * epsilon * rms(values):
            return False
    return True


def _is_explained(exact: Tensor, error: Tensor, own: Tensor, jumps: Tensor, least: float) -> bool:
    """Both as a whole and at the worst element. `least` is allowed where all should be zero."""
    for band in bands(exact.abs()):
        rest = (error[band] - 2 * jumps[band]).clamp(min=0)
        floor = 0 if exact[band].any() else least
        if rms(rest) > LIMIT * rms(own[band]) + rms(jumps[band]) + floor:
            return False
        if rest.max() > LIMIT * own[band].max() + 2 * jumps[band].max() + floor:
            return False
    return True


def _described(want: Tensor, got: Tensor, blame: Tensor) -> str:
    worst = [int(i) for i in torch.unravel_index(blame.flatten().argmax(), want.shape)]
    ours, theirs = (tensor[tuple(worst)].item() for tensor in (got, want))
    form = ".6g" if isinstance(ours, float) else ""
    return f"at {worst} is {ours:{form}}, expected {theirs:{form}}"
