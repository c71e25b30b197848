"""Small calls of a model with PyTorch's answers, by which a saved program is verified."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_patches.fx.nodes import brief
from trt_patches.upstream.pytorch import tree_leaves, tree_map_only, tree_unflatten

from .record import packed, unpacked

Sample = dict[str, Any]  # plain values, as the record holds them
_MOST_KEPT = 2**13  # elements of one result
_LEAST_EQUAL = 0.95  # of the integers in a result, since a near tie may fall either way


def _excerpt(result: Tensor) -> Tensor:
    """The step is odd, so that it does not keep to one column."""
    step = result.numel() // _MOST_KEPT | 1
    return result.detach().flatten()[::step].to("cpu", copy=True)


def answers_of(module: Any, layout: Any, inputs: Sequence[Any], written: Sequence[int]) -> Any:
    """Of each output and each written input, its shape and an excerpt."""
    own = tree_map_only(Tensor, Tensor.clone, list(inputs))
    args, kwargs = tree_unflatten(own, layout)
    results = [*tree_leaves(module(*args, **kwargs)), *(own[place] for place in written)]
    return tree_map_only(Tensor, lambda x: {"shape": list(x.shape), "values": _excerpt(x)}, results)


def make(inputs: Sequence[Any], state: Mapping[str, Tensor], answers: Any, limit: float) -> Sample:
    """A written buffer that starts as zeros, as a cache does, is stored as None."""
    contents = {
        "inputs": tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), list(inputs)),
        "on_gpu": [isinstance(x, Tensor) and x.is_cuda for x in inputs],
        "state": {name: x.detach().cpu() if x.any() else None for name, x in state.items()},
        "answers": answers,
    }
    torch.save(contents, file := io.BytesIO())
    return {
        "inputs": ", ".join(map(brief, inputs)),
        "limit": limit,
        "data": packed(file.getvalue()),
    }


@torch.no_grad()
def problems(sample: Sample, module: Any, layout: Any, written: Sequence[int]) -> Iterator[str]:
    """Sets the module's written buffers as they were for the sample, and calls it."""
    contents = torch.load(io.BytesIO(unpacked(sample["data"])), weights_only=True)
    for name, start in contents["state"].items():
        buffer = module.get_buffer(name)
        buffer.zero_() if start is None else buffer.copy_(start)
    placed = zip(contents["inputs"], contents["on_gpu"], strict=True)
    got = answers_of(module, layout, [x.cuda() if on_gpu else x for x, on_gpu in placed], written)
    for number, pair in enumerate(zip(got, contents["answers"], strict=True)):
        if problem := _difference(*pair, sample["limit"]):
            yield f"result {number} {problem}"


def _difference(got: Any, want: Any, limit: float) -> str | None:
    if not isinstance(want, dict):
        return None if got == want else f"is {got}, not {want}"
    if got["shape"] != want["shape"]:
        return f"has shape {got['shape']}, not {want['shape']}"
    ours, theirs = got["values"], want["values"]
    if not (theirs.is_floating_point() or theirs.is_complex()):
        wrong = int((ours != theirs).sum())
        is_right = wrong <= (1 - _LEAST_EQUAL) * len(theirs)
        return None if is_right else f"differs in {wrong} of {len(theirs)} values"
    ours, theirs = ours.to(torch.complex128), theirs.to(torch.complex128)
    finite = theirs.isfinite()
    if not torch.equal(ours.isfinite(), finite):
        return "has NaN or infinity in other places"
    error, size = (ours - theirs)[finite].abs().norm(), theirs[finite].abs().norm()
    is_near = error <= limit * size
    return None if is_near else f"is off by {error / size:.2g} of its norm, over {limit:.2g}"
